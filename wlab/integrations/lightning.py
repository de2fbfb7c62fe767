"""wlab as a callback of Lightning's Trainer."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from wlab.integrations.attachment import Attachment
from wlab.launch.options import AttachOptions

if TYPE_CHECKING:
    Callback = object
elif ("pytorch_lightning" in sys.modules and "lightning" not in sys.modules) or find_spec("lightning") is None:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["WlabCallback"]


class WlabCallback(Callback):
    """Serves each `fit`. It takes the options of `wlab.attach`, and `run` is the attachment while one is under way.

    Trainer(callbacks=[WlabCallback()]).fit(module, loader)
    """

    def __init__(self, **options: Any) -> None:
        self._options = AttachOptions(**options)
        self.run: Attachment | None = None
        self._logged: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_logged": {}}

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Early, since Lightning starts the loader's first pass ahead of `on_train_start`."""
        self.run = Attachment(self._options, stop=lambda: setattr(trainer, "should_stop", True))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        assert self.run
        loader = trainer.train_dataloader
        self.run._detector.follow(module, trainer.optimizers[0], loader if isinstance(loader, DataLoader) else None)

    def _log(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self.run and not trainer.sanity_checking:
            now = dict(trainer.callback_metrics)
            self.run.log({k: v for k, v in now.items() if self._logged.get(k) is not v and v.numel() == 1})
            self._logged = now

    on_validation_end = on_train_epoch_end = _log

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            self._log(trainer)

    def _detach(self, *_: Any, **__: Any) -> None:
        run, self.run = self.run, None
        if run:
            run.detach()

    on_fit_end = on_exception = _detach
