"""What any command needs of the machine: TensorFlow's start-up, GPUs, files and the console."""
