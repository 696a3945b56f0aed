"""What the VS Code extension runs as `gpuext editor …`. It is no verb, and changes with the extension."""
