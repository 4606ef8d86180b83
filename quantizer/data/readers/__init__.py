"""One file for each kind of data. `quantizer.data.loading.READERS` lists those that read files."""
