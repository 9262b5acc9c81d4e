"""Random kernels that reshape, sort, scan and scatter tiles of many types, among products, loops and roles."""

from generator import TILES, WideWriter


class WordyWriter(WideWriter):
    EXTENTS = [128, 64, 64, 100, 16, 6], [64, 64, 128, 72, 8], [64, 16, 32, 72]

    def moved(self, tile):
        """An R x C tile of the same type, whose elements are this one's."""
        return self.pick(
            [
                f"{tile}[:, ::-1]",
                f"{tile}[::-1]",
                f"rd.concatenate([{tile}[:, 3:][:, ::-1], {tile}[:, :3]], 1)",
                f"{tile}.reshape(C, R).T",
                f"{tile}.T.reshape(R, C)",
                f"{tile}.reshape(R, 2, -1).transpose(0, 2, 1).reshape(R, C)",
                f"{tile}.reshape(2, -1, 4, C // 4)[::-1, :, ::-1].reshape(R, C)",
                f"rd.concatenate([{tile}[:, 1::2], {tile}[:, ::2]], 1)",
                f"rd.concatenate([{tile}[3:], {tile}[:3]])",
                f"rd.stack([{tile}[:, : C // 2], -{tile}[:, C // 2 :]], -1).reshape(R, C)",
            ]
        )

    def product(self):
        half = f"clip({self.pick(TILES)}).astype(rd.bfloat16)"
        packed = f"tile(narrow, {self.scalar()}, {self.scalar()} * 16, C, K // 2).astype(rd.bfloat16)"
        left, right = self.load("R", "K"), self.load("K", "C")
        return self.pick(
            [
                *[super().product()] * 4,
                f"({left}.astype(rd.int8) @ {right}.astype(rd.int8)).astype(rd.float32)",
                f"{left}.astype(rd.tfloat32) @ {right}.astype(rd.tfloat32)",
                f"{self.moved(half)}.astype(rd.tfloat32) @ {self.load('C', 'C')}.astype(rd.tfloat32)",
                f"{self.load('R', '16')}.astype(rd.float32) @ {self.load('16', 'C')}.astype(rd.float32)",
                f"{self.moved(half)} @ {self.load('C', 'C')}",
                f"{self.load('R', 'R')} @ {self.moved(half)}",
                f"{self.moved(self.load('R', 'C'))} @ {self.load('C', 'C')}",
                f"{self.load('R', 'K')} @ rd.stack([{packed}, -{packed}], -1).reshape(C, K).T",
                f"({self.load('R', 'K')}.reshape(2, -1, K) @ {self.load('2 * K', 'C')}.reshape(2, K, C)).reshape(R, C)",
            ]
        )

    def word(self):
        t, u = self.pick(TILES), self.pick(TILES)
        axis, groups = self.pick("01"), self.pick(["2", "4", "C // 2"])
        distinct = f"(rd.arange(R) * 7 + {self.scalar()}) % R - 1"  # no extent is a multiple of 7
        repeated = "table[rd.arange(R) % 9] * 3 - 1"
        grouped = f"{u}.reshape(R, {groups}, -1)"
        return self.pick(
            [
                f"{t} = {self.moved(u)}",
                f"{t} = ({self.moved(f'(clip({u}).astype(rd.int64) << 33)')} >> 32).astype(rd.float32)",
                f"{t} = rd.floor(clip({u}) * 7 / 7) + rd.round(rd.sqrt(clip({u}) ** 2))",
                f"{t} = ({self.moved(f'clip({u}).view(rd.uint32)')} ^ 2**31).view(rd.float32)",
                f"{t} = rd.floor(rd.random({self.scalar()}, rd.arange(R * C).reshape(R, C)) * 4)",
                f"{t} = clip({u}).astype(rd.int16).view(rd.int4).astype(rd.float32)",
                f"{t} = {self.moved(f'({self.product()})')}",
                f"{t} = clip({u}) + {self.moved(self.load('R', 'C'))}",
                f"{t} = clip({grouped} - {grouped}.max(2, keepdims=True)).reshape(R, C)",
                f"{t} = rd.scan(rd.maximum, {u}, {axis}, {self.pick([True, False])})",
                f"column = rd.sort(clip({u})[2:3], descending={self.pick([True, False])})",
                f"row = {u}.argmax(1, keepdims=True) * 1.0",
                f"row = rd.topk({u}, 2)[{self.pick('01')}][:, 1:] * 1.0",
                f"s = int({u}.argmin()) % 3 + int(({u} > 3).any())",
                f"out[item, {self.pick('01')}, {distinct}, :] = {self.result()}",
                f"log[item, 1, {distinct}, rd.span({self.scalar()}, C, 70)] = {self.result()}",
                f"{t} = clip(log[item, 1:3, : R // 2, :].astype(rd.float32)).reshape(R, C)",
                f"log[item, 2:4, : R // 2, :] = ({self.result()}).reshape(2, -1, C)",
                f"rd.atomic_add(sums, ({repeated}, rd.span({self.scalar()} * 8, C)), clip({self.result()}))",
                f"rd.atomic_add(sums, (1, clip({u}).astype(rd.int32)), 1.0)",
            ]
        )

    def simple(self):
        return self.word() if self.chance.random() < 0.55 else super().simple()

    def indented(self, depth):
        """A body, which may leave its step or its loop early."""
        lines = super().indented(depth)
        if self.indices and self.chance.random() < 0.3:
            condition = self.pick([f"{self.scalar()} == 2", f"clip({self.pick(TILES)}).sum() > 9"])
            lines = [f"    if {condition}: {self.pick(['break', 'continue'])}", *lines]
        return lines
