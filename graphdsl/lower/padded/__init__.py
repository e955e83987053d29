"""Modules in which every type is static, for sizes that vary within bounds."""
