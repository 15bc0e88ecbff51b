"""The routes of OpenAI's API and of vLLM's additions to it."""
