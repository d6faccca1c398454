"""What earlier calls have shown about a model's lookups and convolutions."""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from fastcnn.acceleration.descriptions import Site
from fastcnn.acceleration.script import Scripts

# Watching costs time. What has failed this often is watched only now and then, in case the
# obstacle lay in those batches.
_STRIKES, _PERIOD = 4, 64


@dataclass
class Findings:
    """Those of one call."""

    pooled: set[Site] = field(default_factory=set)  # led to a max that the op can compute
    obstacles: dict[Site, str] = field(default_factory=dict)
    deferred: set[Site] = field(default_factory=set)
    urgent: set[Site] = field(default_factory=set)  # their maxima went where no `Call` can follow
    interrupted: bool = False  # some convolutions were not followed to their end
    has_fused_parts: bool = False  # such as a fastcnn.TextCNN
    norms: int = 0  # local response norms that were fused

    @property
    def fusable(self) -> set[Site]:
        return self.pooled - self.obstacles.keys()

    def lines(self, model: nn.Module) -> tuple[list[str], list[str]]:
        """In words: what is fused, and what is not."""
        names = {id(p): name.removesuffix(".weight") for name, p in model.named_parameters()}

        def named(site: Site) -> str:
            name = names.get(site.parameter, f"with weights {list(site.shape)}")
            return f"{site.kind} {name}"

        fused = sorted(map(named, self.fusable))
        if self.norms:
            fused.append("local response norm")
        return fused, sorted(f"{named(site)}: {why}" for site, why in self.obstacles.items())


@dataclass
class Plan:
    """For calls of one kind: see `forward.kind_of_call`."""

    calls: int = 0
    proven: set[Site] = field(default_factory=set)
    urgent: set[Site] = field(default_factory=set)
    strikes: Counter[Site] = field(default_factory=Counter)  # obstacles since it was last fused
    scripts: Scripts = field(default_factory=Scripts)
    has_norms: bool = False
    idle_calls: int = 0  # in a row, in which nothing could be fused

    def ignores(self, site: Site) -> bool:
        return site not in self.proven and self.strikes[site] >= _STRIKES and not self._retries()

    def ignores_all(self) -> bool:
        return self.idle_calls >= _STRIKES and not self._retries()

    def _retries(self) -> bool:
        return self.calls % _PERIOD == 0

    def learn(self, findings: Findings) -> bool:
        """Returns whether the call changed what is fused."""
        for site in findings.deferred & findings.fusable:
            self.strikes[site] = 0
        self.strikes.update(findings.obstacles.keys())
        before = (self.proven, self.has_norms)
        # New sets, since other threads may be reading these.
        self.proven = (self.proven | findings.pooled) - findings.obstacles.keys()
        self.urgent = self.urgent | findings.urgent
        self.has_norms = self.has_norms or findings.norms > 0
        self.idle_calls = (
            0 if self.proven or self.has_norms or findings.has_fused_parts else self.idle_calls + 1
        )
        if changed := before != (self.proven, self.has_norms):
            self.scripts = Scripts()
        return changed
