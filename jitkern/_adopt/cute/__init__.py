LIBRARIES = ("cutlass", "torch")  # torch comes before the libraries that read their settings
