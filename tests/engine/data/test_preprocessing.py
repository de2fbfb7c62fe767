"""Fitting a recipe to a run's datasets."""

from harness import refused
from torch.utils.data import Dataset

from wlab.engine.data.dataset import DataSource
from wlab.engine.data.preprocessing import Preprocessing
from wlab.recipe.config import recipe_of
from wlab.surgery.rollback.transaction import Transaction


class MissingFiles(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        raise FileNotFoundError(f"images/{i}.png")


def test_if_no_sample_loads_the_refusal_has_the_datasets_error():
    preprocessing = Preprocessing({"train": DataSource(MissingFiles(), "train_data", shuffle=False)}, "xyxy", None)
    recipe = recipe_of("data_augmentation_options { random_horizontal_flip {} }")
    with refused("invalid_data", "FileNotFoundError", "images/3.png"), Transaction() as tx:
        preprocessing.arrange(tx, recipe, 2)
