from trunkline.offline import Engine as Engine
from trunkline.offline import EngineError as EngineError

__version__: str
