"""torchvision's MobileNetV2, set up for pictures of 32 x 32."""

from torch import nn
from torchvision.models import MobileNetV2
from torchvision.ops import Conv2dNormActivation

# expansion, channels, blocks, stride of the first block
_GROUPS = [[1, 16, 1, 1], [6, 24, 2, 1], [6, 32, 3, 1], [6, 64, 4, 2], [6, 96, 3, 1], [6, 160, 3, 2], [6, 320, 1, 1]]
_FEATURES = 1280


def mobilenet_v2(alpha: float = 1.0, classes: int = 10) -> nn.Module:
    model = MobileNetV2(classes, width_mult=alpha, inverted_residual_setting=_GROUPS, dropout=0.0)
    model.features[0][0].stride = (1, 1)
    if model.last_channel != _FEATURES:  # torchvision widens the last layer too when alpha is above 1
        inputs = model.features[-1][0].in_channels
        model.features[-1] = Conv2dNormActivation(inputs, _FEATURES, kernel_size=1, activation_layer=nn.ReLU6)
        model.classifier[-1] = nn.Linear(_FEATURES, classes)
        model.last_channel = _FEATURES
    return model
