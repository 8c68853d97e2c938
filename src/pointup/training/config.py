"""The keys of a recipe. The defaults of PUNO and PU-Transformer are their papers' sizes.

Field names are recipe keys, which users store, so they never change. docs/training.md lists them.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pointup.ops.graph import NEIGHBOR_COUNT

Fraction = Annotated[float, Field(ge=0, le=1)]
NeighborCount = Annotated[int, Field(ge=2, le=63)]
Width = Annotated[int, Field(gt=0, multiple_of=8)]
FusionInput = Literal["both", "offsets", "none"]
Norm = Literal["none", "batch", "layer"]


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SurfaceNetworkConfig(Config):
    width: PositiveInt = 128  # channels of a point
    edge_width: PositiveInt = 48  # channels of a message
    rounds: NonNegativeInt = 3  # message-passing layers
    links: int = Field(default=NEIGHBOR_COUNT, ge=4, le=NEIGHBOR_COUNT)  # neighbors in each layer
    operator_width: PositiveInt = 32  # channels of the projection head
    vector_count: NonNegativeInt = 0  # equivariant vectors that each point sends to its neighbors
    modulated: bool = False  # latent features also multiply the projection head's hidden layer
    outlier_head: bool = False
    uncertainty_head: bool = False


class PunoNetworkConfig(Config):
    aligned: bool = False  # each patch is rotated onto its principal axes
    neighbours: NeighborCount = 8
    octaves: NonNegativeInt = 4
    displacement_width: NonNegativeInt = 64  # 0 for no vertex displacement
    patch_width: PositiveInt = 128
    dynamic_graph: bool = True  # later edge convolutions find neighbors in feature space
    degree: Literal[1, 2, 3] = 2
    kernel: Literal["galerkin", "local", "softmax"] = "galerkin"
    operator_width: PositiveInt = 128
    heads: PositiveInt = 8
    layers: NonNegativeInt = 2  # 0 for no neural operator
    refinement_width: NonNegativeInt = 0  # of a second displacement network, on the dense points

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.operator_width % self.heads:
            raise ValueError(f"operator_width={self.operator_width} must be a multiple of heads={self.heads}")
        return self


class TransformerNetworkConfig(Config):
    aligned: bool = False
    neighbours: NeighborCount = 20
    widths: list[Width] = Field(default=[32, 64, 128, 256, 256], min_length=1)
    geometry: FusionInput = "both"  # what positional fusion takes of positions
    features: FusionInput = "both"  # and of features
    attention: Literal["sc-msa", "msa"] = "sc-msa"
    norms: tuple[Norm, Norm] = ("layer", "layer")  # before the attention, and before the MLP
    residual: bool = False  # the tail predicts offsets from the input points instead of positions


class DataConfig(Config):
    """The number of distinct ground-truth surfaces of each kind."""

    machined: NonNegativeInt = 200  # CSG shapes
    organic: NonNegativeInt = 200
    scans: NonNegativeInt = 100  # simulated
    wires: NonNegativeInt = 0  # scenes of wires and poles over terrain
    own: NonNegativeInt = 200  # drawn from `--data`
    samples: int = Field(default=100_000, ge=16_384)  # of each object's surface
    validation: float = Field(default=0.05, gt=0, lt=1)  # this fraction more is generated and held out
    category_weights: dict[str, PositiveFloat] = {}  # of the top-level directories of `--data`; 1 if absent
    deformed_categories: list[str] = []  # whose meshes are also bent when they are drawn again


class CropConfig(Config):
    """What a step sees. Fractions are of the crops, and lengths are in point spacings."""

    count: PositiveInt = 4  # batch size of each process
    points: int = Field(default=512, ge=64, le=2048)
    on_object: tuple[PositiveInt, PositiveInt] = (900, 4500)  # range of input points on a whole object
    truth: int = Field(default=32, ge=6)  # ground-truth samples for each input point
    small_objects: Fraction = 0  # two whole objects of half the points each
    # Crops of objects that are none of these three are random samples.
    thickets: Fraction = 0.025  # scattered into a volume, like foliage
    even: Fraction = 0.565  # Poisson-disk samples
    voxels: Fraction = 0.05  # one point in each voxel
    variable_density: Fraction = 0  # of the random samples: a density gradient, or stripes like scan lines
    noisy: Fraction = 0.2
    noise: tuple[NonNegativeFloat, NonNegativeFloat] = (0, 0.35)  # range of the standard deviation
    heavy_noise: Fraction = 0  # of the noisy crops, with a standard deviation up to `max_noise`
    max_noise: PositiveFloat = 1.5
    directional_noise: Fraction = 0  # of the noisy crops of objects: along the rays of a distant sensor
    quantized: Fraction = 0  # of the scans: depth steps, as in RGB-D cameras
    with_outliers: Fraction = 0.03
    outlier_fraction: tuple[PositiveFloat, PositiveFloat] = (0.015, 0.015)  # range, of a crop's points
    outlier_distance: tuple[PositiveFloat, PositiveFloat] = (3, 3)  # range of the standard deviation


class BufferConfig(Config):
    """The replay buffer of crops on the training device."""

    capacity: PositiveInt = 512  # crops
    crops_per_surface: PositiveInt = 6  # cut from a surface each time that it is generated
    reuse: PositiveFloat = 2  # mean number of times that a crop is trained on, each with new noise


class ScheduleConfig(Config):
    """Each stage of a run has its own warm-up and decay."""

    steps: PositiveInt = 5000
    optimiser: Literal["muon", "adam"] = "muon"
    rate: PositiveFloat = 4e-3  # peak learning rate
    warm_up: NonNegativeInt = 60  # steps
    decay: Literal["linear", "cosine", "stepped"] = "linear"
    final_rate: NonNegativeFloat = 0  # of the cosine decay
    period: PositiveInt | None = (
        None  # steps of a cosine half-wave, or between stepped decays; else the stage
    )
    validate_every: PositiveInt = 500  # steps; a checkpoint is saved as often
    validation_batches: PositiveInt = 16
    bfloat16: bool = False  # mixed precision, on a GPU or a CPU with AVX-512
    compile: bool = False  # fuse a surface network's kernels on a GPU, which takes a minute or two


class SurfaceLossConfig(Config):
    """The weight of each term; see `objectives/surface_losses.py`."""

    surface: NonNegativeFloat = 3  # distance from projected points to the surface
    foot: NonNegativeFloat = 1.5  # their distance to the surface point nearest to where they started
    worst: NonNegativeFloat = 2  # the squares of both
    reach: NonNegativeFloat = 0  # ground truth that the projected points leave uncovered
    normal: NonNegativeFloat = 0.2
    patch: NonNegativeFloat = 0.5  # distance from patch samples to the surface
    cover: NonNegativeFloat = 1  # distance from the ground truth to the patch samples
    quadric: NonNegativeFloat = 0.4
    area: NonNegativeFloat = 0.3
    foliage: NonNegativeFloat = 0.1
    outlier: NonNegativeFloat = 0.2
    uncertainty: NonNegativeFloat = 0.01
    # A crop has the weight 1 / (1 + noise_discount * noise + foliage_discount * fraction of foliage).
    noise_discount: NonNegativeFloat = 0
    foliage_discount: NonNegativeFloat = 0


class ChamferLossConfig(Config):
    even_truth: bool = False  # thin the ground truth to a Poisson-disk sample of the prediction's size
    surface_weight: NonNegativeFloat = 0  # of the unsquared distance to the surface, beside the Chamfer loss


class PunoLossConfig(ChamferLossConfig):
    ratio: PositiveInt = 16
    stages: tuple[NonNegativeFloat, PositiveFloat, NonNegativeFloat] = (50, 300, 300)  # relative step counts
    joint: bool = False  # the vertex displacement keeps learning in the patch stage


class Recipe(Config):
    architecture: str
    seed: NonNegativeInt = 0
    hasty: bool = False  # a surface model refines generated points in one short step instead of two
    network: Config
    data: DataConfig = DataConfig()
    crops: CropConfig = CropConfig()
    buffer: BufferConfig = BufferConfig()
    schedule: ScheduleConfig = ScheduleConfig()

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments of the network."""
        patch = {} if self.architecture == "surface" else {"patch_points": self.crops.points}
        return patch | self.network.model_dump(mode="json")


class SurfaceRecipe(Recipe):
    architecture: str = "surface"
    network: SurfaceNetworkConfig = SurfaceNetworkConfig()
    loss: SurfaceLossConfig = SurfaceLossConfig()


class PunoRecipe(Recipe):
    network: PunoNetworkConfig = PunoNetworkConfig()
    loss: PunoLossConfig = PunoLossConfig()


class TransformerRecipe(Recipe):
    network: TransformerNetworkConfig = TransformerNetworkConfig()
    loss: ChamferLossConfig = ChamferLossConfig()


RECIPE_TYPES: dict[str, type[Recipe]] = {
    "surface": SurfaceRecipe,
    "puno": PunoRecipe,
    "pu-transformer": TransformerRecipe,
}
