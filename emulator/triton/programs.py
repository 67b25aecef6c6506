"""Small matrix products for Blackwell. Every matrix in global memory is row-major."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

WARPS = gl.constexpr(4)
# How a pair of CTAs divides a matrix.
BY_ROWS = gl.constexpr(((1, 0),))
BY_COLUMNS = gl.constexpr(((0, 1),))


@triton.jit
def dot(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr
) -> None:
    """`out = a @ b`, with every layout and all synchronisation left to the compiler."""
    rows, columns, depths = tl.arange(0, m), tl.arange(0, n), tl.arange(0, k)
    left = tl.load(a + rows[:, None] * k + depths[None, :])
    right = tl.load(b + depths[:, None] * n + columns[None, :])
    tl.store(out + rows[:, None] * n + columns[None, :], tl.dot(left, right))


@gluon.jit
def offsets(
    rows: gl.constexpr, columns: gl.constexpr, stride: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    down = gl.arange(0, rows, layout=gl.SliceLayout(1, layout))
    across = gl.arange(0, columns, layout=gl.SliceLayout(0, layout))
    return down[:, None] * stride + across[None, :]


@gluon.jit
def to_shared(
    matrix: gl.tensor,
    rows: gl.constexpr,
    columns: gl.constexpr,
    swizzle: gl.constexpr,
    halves: gl.constexpr = (),
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0], halves)
    values = gl.load(matrix + offsets(rows, columns, columns, layout))
    swizzled: gl.constexpr = gl.NVMMASharedLayout(swizzle, 16, rank=2, cga_layout=halves)
    return gl.allocate_shared_memory(values.dtype, [rows, columns], swizzled, values)


@gluon.jit
def to_tensor_memory(
    matrix: gl.tensor, rows: gl.constexpr, columns: gl.constexpr, shape: gl.constexpr
) -> blackwell.tensor_memory_descriptor:
    element: gl.constexpr = matrix.dtype.element_ty
    packed: gl.constexpr = blackwell.TensorMemoryLayout((rows, columns), col_stride=1)
    layout: gl.constexpr = blackwell.get_tmem_reg_layout(
        element, (rows, columns), packed, WARPS, shape
    )
    values = gl.load(matrix + offsets(rows, columns, columns, layout))
    return blackwell.allocate_tensor_memory(element, [rows, columns], packed, values)


@gluon.jit
def multiply(
    left: gl.shared_memory_descriptor | blackwell.tensor_memory_descriptor,
    right: gl.shared_memory_descriptor,
    sums: blackwell.tensor_memory_descriptor,
    done: gl.shared_memory_descriptor,
    lap: gl.constexpr,
) -> None:
    blackwell.tcgen05_mma(left, right, sums, use_acc=lap != 0, mbarriers=[done])
    blackwell.mbarrier.wait(done, lap)


@gluon.jit
def rescaled(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    m: gl.constexpr,
    n: gl.constexpr,
    k: gl.constexpr,
    a_store: gl.constexpr,
    b_k_major: gl.constexpr,
    swizzle: gl.constexpr,
    width: gl.constexpr,
) -> None:
    """`out = (a @ b) * (1 + column) + a @ b`: two products, with the sums rescaled in between.

    The factor differs by column so that a store must put each value where a load finds it.
    A is in shared memory if `a_store` is empty, and else gets to tensor memory in that shape.
    With `b_k_major`, `b` is given transposed. The sums move `width` columns at a time.
    """
    left = to_shared(a, m, k, swizzle) if a_store == "" else to_tensor_memory(a, m, k, a_store)
    right = (
        to_shared(b, n, k, swizzle).permute((1, 0)) if b_k_major else to_shared(b, k, n, swizzle)
    )
    whole: gl.constexpr = blackwell.TensorMemoryLayout((m, n), col_stride=1)
    part: gl.constexpr = blackwell.TensorMemoryLayout((m, width), col_stride=1)
    layout: gl.constexpr = blackwell.get_tmem_reg_layout(
        gl.float32, (m, width), part, WARPS, "16x256b"
    )
    sums = blackwell.allocate_tensor_memory(gl.float32, [m, n], whole)
    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    gl.barrier()

    multiply(left, right, sums, done, 0)
    for first in gl.static_range(0, n, width):
        columns = sums.slice(first, width)
        factors = (offsets(m, width, 0, layout) + (1 + first)).to(gl.float32)
        columns.store(columns.load(layout) * factors)
    gl.barrier()
    multiply(left, right, sums, done, 1)
    for first in gl.static_range(0, n, width):
        gl.store(out + first + offsets(m, width, n, layout), sums.slice(first, width).load(layout))


@gluon.jit
def rescaled_by_pair(
    a: gl.tensor,
    b: gl.tensor,
    out: gl.tensor,
    m: gl.constexpr,
    n: gl.constexpr,
    k: gl.constexpr,
    b_k_major: gl.constexpr,
) -> None:
    """`rescaled` on a pair of CTAs. Each has half of A's rows, and half of B's columns."""
    left = to_shared(a, m, k, 128, BY_ROWS)
    if b_k_major:
        right = to_shared(b, n, k, 128, BY_ROWS).permute((1, 0))
    else:
        right = to_shared(b, k, n, 128, BY_COLUMNS)
    whole: gl.constexpr = blackwell.TensorMemoryLayout(
        (m // 2, n), col_stride=1, cta_split_num=(2, 1), two_ctas=True
    )
    layout: gl.constexpr = blackwell.get_tmem_reg_layout(
        gl.float32, (m, n), whole, WARPS, "16x256b", BY_ROWS
    )
    sums = blackwell.allocate_tensor_memory(gl.float32, [m, n], whole)
    done = blackwell.mbarrier.allocate_mbarrier()
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    gl.barrier(cluster=True)

    multiply(left, right, sums, done, 0)
    sums.store(sums.load(layout) * (offsets(m, n, 0, layout) + 1).to(gl.float32))
    gl.barrier(cluster=True)
    multiply(left, right, sums, done, 1)
    gl.store(out + offsets(m, n, n, layout), sums.load(layout))
