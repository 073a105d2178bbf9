"""What a `quality` case records besides its `kl` and its `top1_agreement`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Nats = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class Quality(BaseModel):
    """Each KL is a mean over the text's positions. A figure that was not measured is None."""

    model_config = ConfigDict(frozen=True)

    positions: int
    kl_interval: tuple[Nats, Nats] | None = None  # at 95%
    kl_p99: Nats | None = None
    is_lower_bound: bool = False  # `kl` counts all of the unlikely tokens as one
    file_kl: Nats | None = None  # of the quantised weights alone, computed in fp32
    file_top1_agreement: Share | None = None
    added_kl: Nats | None = None  # of the device, from those weights in fp32
    added_kl_limit: Nats | None = None
