"""From a chat's images to the multimodal inputs that workers get."""
