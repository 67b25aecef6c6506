"""Streams, CUDA graphs and the workspaces that they use."""

import torch

import fmha
from plain import assert_batch_matches, ints, needs_gpu, random


def inputs(keys, dim=64, dtype=torch.bfloat16):
    """Few heads and many keys, so that they are split through the workspace."""
    return [random(1, n, heads, dim, dtype=dtype) for n, heads in [(1, 4), (keys, 1), (keys, 1)]]


@needs_gpu
def test_a_captured_call_launches_only_attention():
    q, k, v = inputs(1200)
    wanted = fmha.flash_attn_with_kvcache(q, k, v, num_splits=17)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fmha.flash_attn_with_kvcache(q, k, v, num_splits=17)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert [name.split("_")[0] for name in on_gpu] == ["decode"]
    assert torch.equal(out, wanted)


@needs_gpu
def test_the_graph_pool_may_dirty_a_workspace_between_calls():
    q, k, v = inputs(1200)
    wanted = fmha.flash_attn_with_kvcache(q, k, v, num_splits=17)
    for _ in range(3):  # Later graphs get the counters of those that are gone.
        graph, outs = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            for _ in range(2):
                torch.full((1 << 19,), 77, dtype=torch.uint8, device=q.device)
                outs.append(fmha.flash_attn_with_kvcache(q, k, v, num_splits=17))
        for _ in range(2):
            graph.replay()
            assert all(torch.equal(out, wanted) for out in outs)


@needs_gpu
def test_runs_follow_the_current_stream():
    q, k, v = inputs(5000)
    wanted = fmha.flash_attn_func(q, k, v)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fmha.flash_attn_func(late, k, v)  # The first run on a stream waits for the device.
        torch.cuda._sleep(50_000_000)
        out = fmha.flash_attn_func(late.copy_(q), k, v)
    torch.cuda.synchronize()
    assert torch.equal(out, wanted)


@needs_gpu
def test_a_replay_appends_and_reads_the_lengths_of_the_moment():
    q, k, v = inputs(5000)
    new, lengths, graph = random(1, 1, 1, 64), ints([10]), torch.cuda.CUDAGraph()
    fmha.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=lengths)
    with torch.cuda.graph(graph):
        out = fmha.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=lengths)
    for length in (4999, 0, 2345):
        lengths.fill_(length)
        graph.replay()
        assert torch.equal(k[:, length], new[:, 0])
        assert_batch_matches(out, None, q, k, v, [length + 1])


@needs_gpu
def test_a_kernel_may_be_first_used_during_capture():
    q, k, v = inputs(3000, 256, torch.float16)  # No other test has this type and width.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fmha.flash_attn_func(q, k, v)
    graph.replay()
    assert_batch_matches(out, None, q, k, v)


@needs_gpu
def test_graphs_of_one_stream_replay_together_on_others():
    runs = []
    for _ in range(4):
        tensors, graph = inputs(8000), torch.cuda.CUDAGraph()
        wanted = fmha.flash_attn_func(*tensors)
        with torch.cuda.graph(graph):
            outs = torch.stack([fmha.flash_attn_func(*tensors) for _ in range(20)])
        runs.append((graph, torch.cuda.Stream(), outs, wanted, tensors))
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    for _ in range(20):
        for graph, stream, *_ in runs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for _, _, outs, wanted, _ in runs:
        assert torch.equal(outs, wanted.expand_as(outs))


@needs_gpu
def test_graphs_made_by_the_compiler():
    compiled = torch.compile(fmha.flash_attn_func, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        q, k, v = inputs(5000)
        assert torch.equal(compiled(q, k, v), fmha.flash_attn_func(q, k, v))


@needs_gpu
def test_memory_is_flat_while_lengths_change():
    q, k, v = inputs(3000)
    before = torch.cuda.memory_allocated()
    for length in range(1, 3000):
        fmha.flash_attn_func(q, k[:, :length], v[:, :length])
    assert torch.cuda.memory_allocated() <= before
