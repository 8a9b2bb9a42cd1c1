"""What an operator switches on: throttle policies, inline tools and remote models."""
