"""Nothing is planted. Lightning trains for four epochs, and validates and saves after each."""

from tiny_lightning import Autoencoder, batches, trainer

trainer(max_epochs=4).fit(Autoencoder(), batches(80), batches(20))
