"""What every backend's operators must do. Subclass `OperatorCases` beside a `subject` fixture."""

from tests.backends.cases.attention import AttentionCases
from tests.backends.cases.cache import CacheCases
from tests.backends.cases.experts import ExpertCases
from tests.backends.cases.four_bit import FourBitCases
from tests.backends.cases.latent import LatentCases
from tests.backends.cases.products import ProductCases
from tests.backends.cases.rows import RowCases
from tests.backends.cases.sampling import SamplingCases


class OperatorCases(
    RowCases,
    ProductCases,
    ExpertCases,
    FourBitCases,
    AttentionCases,
    LatentCases,
    CacheCases,
    SamplingCases,
):
    pass
