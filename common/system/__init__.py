"""What lies between the project and the machine: the terminal, files, devices and processes."""
