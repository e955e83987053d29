"""The files and streams of TensorFlow's debugger. Its messages load only when they are needed."""
