"""What is measured on an actor: measures, planted mistakes, intervals and paired differences."""
