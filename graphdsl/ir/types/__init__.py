"""The types of tensors: dtypes, shapes and symbolic sizes."""
