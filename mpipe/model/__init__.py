"""The contract that every kind of model keeps. The kinds are in the sub-packages, and talk to no other rank."""

from mpipe.model.kv_cache import KeyValueCache
from mpipe.model.model import Model, WeightSource
from mpipe.model.parallel_group import ParallelGroup
from mpipe.model.spec import Axis, Boundary, CostKey, Matrix, Share, TensorSpec, UnitSpec
from mpipe.model.unit import MicroBatch, Objective, Unit, Value, mapped, tensors_of
