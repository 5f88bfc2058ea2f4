"""A chat's images, from their URLs to a worker's inlays."""
