"""Predicts a model's speed from its shape, by what each kind of work costs on a device."""

from attrs import frozen

from magnitude.catalog.shape import Shape
from magnitude.interfaces.backend import KVFormat

TURN_PROMPT = 2000
TURN_ANSWER = 400


@frozen
class Pace:
    """The seconds for a decode step, and for a token of a prompt."""

    decode: float
    prefill: float

    @property
    def turn(self) -> float:
        """The seconds for a typical turn of an agent, by which layouts and models are compared."""
        return TURN_PROMPT * self.prefill + TURN_ANSWER * self.decode


@frozen(kw_only=True)
class Work:
    """A model, as far as its speed goes."""

    shape: Shape
    weight_bytes: float
    step_bytes: float
    kv: KVFormat

    @property
    def multiplies(self) -> int:
        return self.shape.token_multiplies + self.shape.output_multiplies

    def attention_multiplies(self, depth: int) -> int:
        return sum(r.count * r.entries(depth) * r.multiplies for r in self.shape.attention)

    def state_bytes(self, depth: int) -> float:
        """What one token moves. Recurrent state, in float32, is both read and written."""
        key_bits, value_bits = self.kv.key_bits, self.kv.value_bits
        bits = sum(
            reads.count * reads.entries(depth) * (reads.keys * key_bits + reads.values * value_bits)
            for reads in self.shape.attention
        )
        return bits / 8 + sum(2 * 4 * each.count * each.size for each in self.shape.recurrences)

    def expert_share(self, tokens: int) -> float:
        """The share of all routed experts that a step reads, if routing is even."""
        every, own = self.shape.expert_parameters, self.shape.step_expert_parameters
        return 1 - (1 - own / every) ** tokens if every > own else 1

    def further_experts(self, tokens: int) -> float:
        """The parameters that a step reads beyond those of one token."""
        every, own = self.shape.expert_parameters, self.shape.step_expert_parameters
        return max(every * self.expert_share(tokens) - own, 0)

    def bytes_of(self, parameters: float) -> float:
        return parameters * self.weight_bytes / self.shape.parameters


@frozen(kw_only=True)
class Rates:
    """A device's speeds. All but `bandwidth` are seconds that come on top of reading memory."""

    bandwidth: float
    parameter: float
    """The time to unpack a weight, and multiply by it once."""
    further_multiply: float
    """A multiply for another sequence in the same step."""
    kernel: float
    attention_multiply: float
    prefill_multiply: float
    prefill_kernel: float
    """A kernel's overhead for each token of a prompt."""
    prefill_attention_multiply: float

    def decode_seconds(self, work: Work, depth: int, sequences: int = 1) -> float:
        further = work.further_experts(sequences)
        parameters = work.shape.step_parameters + further
        moved = work.step_bytes + work.bytes_of(further) + sequences * work.state_bytes(depth)
        return (
            moved / self.bandwidth
            + parameters * self.parameter
            + max((sequences - 1) * work.multiplies - further, 0) * self.further_multiply
            + work.shape.kernels * self.kernel
            + sequences * work.attention_multiplies(depth) * self.attention_multiply
        )

    def head_seconds(self, work: Work) -> float:
        """The part of a decoding step that reads the head."""
        parameters = min(work.shape.vocabulary * work.shape.width, work.shape.step_parameters)
        return parameters * (work.bytes_of(1) / self.bandwidth + self.parameter)

    def prefill_seconds(self, work: Work, depth: int, rows: int) -> float:
        """The time for one token of a step that has `rows`."""
        return (
            work.bytes_of(work.further_experts(rows)) / self.bandwidth / rows
            + work.shape.token_multiplies * self.prefill_multiply
            + work.shape.kernels * self.prefill_kernel
            + work.attention_multiplies(depth) * self.prefill_attention_multiply
        )
