"""`onward pipeline`, for users of Open3D-ML."""
