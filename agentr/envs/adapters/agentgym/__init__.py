"""A client for the TextCraft, ScienceWorld and WebShop servers of AgentGym."""
