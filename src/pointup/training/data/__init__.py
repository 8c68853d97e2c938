"""Ground-truth surfaces, the crops that are cut from them, and their augmentation."""
