"""A model's files, for any family: finding, fetching and converting them, and the LoRAs that change them."""
