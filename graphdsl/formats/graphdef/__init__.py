"""TensorFlow's GraphDef, read into an ordinary graph."""
