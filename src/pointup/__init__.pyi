from .api import Upsampler as Upsampler
from .api import denoise as denoise
from .api import estimate_normals as estimate_normals
from .api import load_module as load_module
from .api import upsample as upsample
from .cloud import PointCloud as PointCloud
from .errors import PointupError as PointupError
from .evaluation.metrics import evaluate as evaluate
from .io.registry import read as read
from .io.registry import write as write
from .jobs import upsample_file as upsample_file

__version__: str
