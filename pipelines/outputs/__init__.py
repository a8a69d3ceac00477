"""What a run leaves: its latents, its clip, its preview, and where they go."""
