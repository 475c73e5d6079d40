"""TextCraft: craft a Minecraft item from the recipes shown."""
