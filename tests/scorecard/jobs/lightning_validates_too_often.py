"""Lightning runs 200 batches of validation after every 20 steps: most of the job."""

from tiny_lightning import Autoencoder, batches, trainer

fitting = trainer(max_epochs=1, val_check_interval=20, enable_checkpointing=False)
fitting.fit(Autoencoder(), batches(130), batches(200))
