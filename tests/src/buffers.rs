//! The tensors of a sample, on a device.

use anyhow::{Result, bail, ensure};
use fmha::{Buffer, DType, Device, Element, Pointers, Problem, Tensors, View, ViewMut};

use crate::SetIfSome;
use crate::case::Statistics;
use crate::outputs::Outputs;
use crate::sample::{Extras, HostTensor, POISON, POISON_F32, Sample};

/// Poisoned elements after each output, to catch a write past its end.
pub const GUARD: usize = 64;

/// A tensor that starts `lead` elements into its buffer.
pub struct DeviceTensor<T: Element = u16> {
    pub buffer: Buffer<T>,
    pub lead: usize,
}

/// Q, K, V or the pool.
pub enum Rows {
    Of16(DeviceTensor),
    Of8(DeviceTensor<u8>),
}

/// The tensors of a [`Sample`], and room for its results.
pub struct Buffers {
    pub q: Rows,
    pub k: Rows,
    pub v: Option<Rows>,
    /// With no `v`, whether a run is given K in its place.
    pub gives_k_twice: bool,
    pub pe: [Option<DeviceTensor>; 2],
    pub cu_seqlens_q: Option<Buffer<i32>>,
    pub cu_seqlens_k: Option<Buffer<i32>>,
    pub kv_lens: Option<Buffer<i32>>,
    pub page_table: Option<Buffer<i32>>,
    pub extras: Extras<Buffer<i32>>,
    pub indices: Option<Buffer<i32>>,
    pub compressed_k: Option<Rows>,
    pub compressed_page_table: Option<Buffer<i32>>,
    pub compressed_indices: Option<Buffer<i32>>,
    pub scales: [Option<Buffer<f32>>; 3],
    pub score_offsets: Option<Buffer<f32>>,
    pub bias_16: Option<DeviceTensor>,
    pub bias_32: Option<DeviceTensor<f32>>,
    pub mask: Option<DeviceTensor<u32>>,
    pub scale: Option<Buffer<f32>>,
    pub sinks: Option<Buffer<f32>>,
    pub sinks_16: Option<Buffer<u16>>,
    pub slopes: Option<Buffer<f32>>,
    pub out: DeviceTensor,
    pub statistics: Statistics<Option<Buffer<f32>>>,
    pub skip_counts: Option<Buffer<u32>>,
}

impl<T: Element> DeviceTensor<T> {
    fn upload(device: &Device, tensor: &HostTensor<T>) -> fmha::Result<Self> {
        Ok(Self { buffer: device.upload(&tensor.buffer)?, lead: tensor.lead })
    }

    pub fn view(&self) -> View<'_> {
        self.buffer.view().offset(self.lead)
    }

    fn address(&self) -> u64 {
        self.buffer.address() + (self.lead * size_of::<T>()) as u64
    }
}

impl Rows {
    fn upload(device: &Device, tensor: &HostTensor, dtype: DType) -> fmha::Result<Self> {
        match dtype.bytes() {
            1 => DeviceTensor::upload(device, &tensor.bytes()).map(Self::Of8),
            _ => DeviceTensor::upload(device, tensor).map(Self::Of16),
        }
    }

    fn write(&mut self, tensor: &HostTensor) -> fmha::Result<()> {
        match self {
            Self::Of16(rows) => rows.buffer.write(&tensor.buffer),
            Self::Of8(rows) => rows.buffer.write(&tensor.bytes().buffer),
        }
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        match self {
            Self::Of16(rows) => rows.buffer.view_mut().offset(rows.lead),
            Self::Of8(rows) => rows.buffer.view_mut().offset(rows.lead),
        }
    }

    /// The bits of the whole buffer, in 16 as on the host.
    pub fn download(&self) -> fmha::Result<Vec<u16>> {
        match self {
            Self::Of16(rows) => rows.buffer.to_vec(),
            Self::Of8(rows) => Ok(rows.buffer.to_vec()?.into_iter().map(u16::from).collect()),
        }
    }

    pub fn view(&self) -> View<'_> {
        match self {
            Self::Of16(rows) => rows.view(),
            Self::Of8(rows) => rows.view(),
        }
    }

    fn address(&self) -> u64 {
        match self {
            Self::Of16(rows) => rows.address(),
            Self::Of8(rows) => rows.address(),
        }
    }
}

impl Buffers {
    pub fn new(device: &Device, sample: &Sample) -> Result<Self> {
        fn list<T: Element>(device: &Device, data: &Option<Vec<T>>) -> Result<Option<Buffer<T>>> {
            Ok(data.as_ref().map(|data| device.upload(data)).transpose()?)
        }
        fn tensor<T: Element>(
            device: &Device,
            data: &Option<HostTensor<T>>,
        ) -> Result<Option<DeviceTensor<T>>> {
            Ok(data.as_ref().map(|data| DeviceTensor::upload(device, data)).transpose()?)
        }
        let sizes = sample.problem.sizes()?;
        let out = HostTensor::filled(POISON, sample.out_lead, sizes.out + GUARD);
        let statistic =
            |wanted: bool| list(device, &wanted.then(|| vec![POISON_F32; sizes.lse + GUARD]));
        let cache = |tensor| Rows::upload(device, tensor, sample.problem.cache_dtype());
        let [q_scale, k_scale, v_scale] =
            sample.scales.each_ref().map(|scales| list(device, scales));
        let mut extras = Extras::default();
        for (to, from) in extras.each_mut().into_iter().zip(sample.extras.each()) {
            *to = list(device, from)?;
        }
        Ok(Self {
            extras,
            q: Rows::upload(device, &sample.q, sample.problem.dtype())?,
            k: cache(&sample.k)?,
            v: sample.v.as_ref().map(cache).transpose()?,
            gives_k_twice: !sample.problem.values_in_keys(),
            pe: [tensor(device, &sample.pe[0])?, tensor(device, &sample.pe[1])?],
            sinks_16: list(device, &sample.sinks_16)?,
            cu_seqlens_q: list(device, &sample.cu_seqlens_q)?,
            cu_seqlens_k: list(device, &sample.cu_seqlens_k)?,
            kv_lens: list(device, &sample.kv_lens)?,
            page_table: list(device, &sample.page_table)?,
            indices: list(device, &sample.indices)?,
            compressed_k: sample.compressed_k.as_ref().map(cache).transpose()?,
            compressed_page_table: list(device, &sample.compressed_page_table)?,
            compressed_indices: list(device, &sample.compressed_indices)?,
            scales: [q_scale?, k_scale?, v_scale?],
            score_offsets: list(device, &sample.score_offsets)?,
            bias_16: tensor(device, &sample.bias_16)?,
            bias_32: tensor(device, &sample.bias_32)?,
            mask: tensor(device, &sample.mask)?,
            scale: list(device, &sample.scale)?,
            sinks: list(device, &sample.sinks)?,
            slopes: list(device, &sample.slopes)?,
            out: DeviceTensor::upload(device, &out)?,
            statistics: Statistics {
                lse: statistic(sample.wants.lse)?,
                row_max: statistic(sample.wants.row_max)?,
                row_sum: statistic(sample.wants.row_sum)?,
            },
            skip_counts: list(device, &sample.problem.skip_softmax().map(|_| vec![0; 2]))?,
        })
    }

    /// Puts another sample of the same problem at the same addresses.
    pub fn refill(&mut self, sample: &Sample) -> Result<()> {
        fn write<T: Element>(to: Option<&mut Buffer<T>>, from: Option<&Vec<T>>) -> Result<()> {
            match (to, from) {
                (Some(buffer), Some(data)) => Ok(buffer.write(data)?),
                (None, None) => Ok(()),
                _ => bail!("the two samples have different tensors"),
            }
        }
        fn write_tensor<T: Element>(
            to: Option<&mut DeviceTensor<T>>,
            from: Option<&HostTensor<T>>,
        ) -> Result<()> {
            write(to.map(|to| &mut to.buffer), from.map(|from| &from.buffer))
        }
        self.q.write(&sample.q)?;
        self.k.write(&sample.k)?;
        for (to, from) in [(&mut self.v, &sample.v), (&mut self.compressed_k, &sample.compressed_k)]
        {
            ensure!(to.is_some() == from.is_some(), "the two samples have different tensors");
            to.iter_mut().zip(from).try_for_each(|(to, from)| to.write(from))?;
        }
        for (to, from) in self.scales.iter_mut().zip(&sample.scales) {
            write(to.as_mut(), from.as_ref())?;
        }
        for (to, from) in self.extras.each_mut().into_iter().zip(sample.extras.each()) {
            write(to.as_mut(), from.as_ref())?;
        }
        for (to, from) in self.pe.iter_mut().zip(&sample.pe) {
            write_tensor(to.as_mut(), from.as_ref())?;
        }
        write(self.sinks_16.as_mut(), sample.sinks_16.as_ref())?;
        write(self.score_offsets.as_mut(), sample.score_offsets.as_ref())?;
        write(self.cu_seqlens_q.as_mut(), sample.cu_seqlens_q.as_ref())?;
        write(self.cu_seqlens_k.as_mut(), sample.cu_seqlens_k.as_ref())?;
        write(self.kv_lens.as_mut(), sample.kv_lens.as_ref())?;
        write(self.page_table.as_mut(), sample.page_table.as_ref())?;
        write(self.indices.as_mut(), sample.indices.as_ref())?;
        write(self.compressed_page_table.as_mut(), sample.compressed_page_table.as_ref())?;
        write(self.compressed_indices.as_mut(), sample.compressed_indices.as_ref())?;
        write_tensor(self.bias_16.as_mut(), sample.bias_16.as_ref())?;
        write_tensor(self.bias_32.as_mut(), sample.bias_32.as_ref())?;
        write_tensor(self.mask.as_mut(), sample.mask.as_ref())?;
        write(self.scale.as_mut(), sample.scale.as_ref())?;
        write(self.sinks.as_mut(), sample.sinks.as_ref())?;
        write(self.slopes.as_mut(), sample.slopes.as_ref())
    }

    pub fn tensors(&mut self) -> Tensors<'_> {
        let (q, k) = (self.q.view(), self.k.view());
        let out = self.out.buffer.view_mut().offset(self.out.lead);
        let tensors = match &self.v {
            Some(v) => Tensors::new(q, k, v.view(), out),
            None if self.gives_k_twice => Tensors::new(q, k, k, out),
            None => Tensors::without_v(q, k, out),
        };
        let [q_scale, k_scale, v_scale] = self.scales.each_ref().map(Option::as_ref);
        tensors
            .set(self.cu_seqlens_q.as_ref(), Tensors::cu_seqlens_q)
            .set(self.cu_seqlens_k.as_ref(), Tensors::cu_seqlens_k)
            .set(self.kv_lens.as_ref(), Tensors::kv_lens)
            .set(self.page_table.as_ref(), Tensors::page_table)
            .set(self.extras.page_offsets.as_ref(), Tensors::page_offsets)
            .set(self.extras.last_page_lens.as_ref(), Tensors::last_page_lens)
            .set(self.extras.left_padding.as_ref(), Tensors::left_padding)
            .set(self.extras.tail_mask.as_ref(), Tensors::tail_mask)
            .set(self.extras.ranges.as_ref(), Tensors::ranges)
            .set(self.extras.index_lens.as_ref(), Tensors::index_lens)
            .set(self.extras.compressed_index_lens.as_ref(), Tensors::compressed_index_lens)
            .set(self.pe[0].as_ref().map(DeviceTensor::view), Tensors::q_pe)
            .set(self.pe[1].as_ref().map(DeviceTensor::view), Tensors::k_pe)
            .set(self.sinks_16.as_ref(), Tensors::sinks)
            .set(self.indices.as_ref(), Tensors::indices)
            .set(self.compressed_k.as_ref().map(Rows::view), Tensors::compressed_k)
            .set(self.compressed_page_table.as_ref(), Tensors::compressed_page_table)
            .set(self.compressed_indices.as_ref(), Tensors::compressed_indices)
            .set(q_scale, Tensors::q_scale)
            .set(k_scale, Tensors::k_scale)
            .set(v_scale, Tensors::v_scale)
            .set(self.score_offsets.as_ref(), Tensors::score_offsets)
            .set(self.bias_16.as_ref().map(DeviceTensor::view), Tensors::bias)
            .set(self.bias_32.as_ref().map(DeviceTensor::view), Tensors::bias)
            .set(self.mask.as_ref().map(DeviceTensor::view), Tensors::mask)
            .set(self.scale.as_ref(), Tensors::scale)
            .set(self.sinks.as_ref(), Tensors::sinks)
            .set(self.slopes.as_ref(), Tensors::alibi_slopes)
            .set(self.statistics.lse.as_mut(), Tensors::lse)
            .set(self.statistics.row_max.as_mut(), Tensors::row_max)
            .set(self.statistics.row_sum.as_mut(), Tensors::row_sum)
            .set(self.skip_counts.as_mut(), Tensors::skip_counts)
    }

    /// The same as addresses, with no workspace yet.
    pub fn pointers(&self) -> Pointers {
        fn address<T: Element>(buffer: &Option<Buffer<T>>) -> u64 {
            buffer.as_ref().map_or(0, Buffer::address)
        }
        let (q, k, out) = (self.q.address(), self.k.address(), self.out.address());
        let v = self.v.as_ref().map_or(if self.gives_k_twice { k } else { 0 }, Rows::address);
        let bias_16 = self.bias_16.as_ref().map_or(0, DeviceTensor::address);
        let mut pointers = Pointers::new(q, k, v, out);
        pointers.cu_seqlens_q = address(&self.cu_seqlens_q);
        pointers.cu_seqlens_k = address(&self.cu_seqlens_k);
        pointers.kv_lens = address(&self.kv_lens);
        pointers.page_table = address(&self.page_table);
        [
            pointers.page_offsets,
            pointers.last_page_lens,
            pointers.left_padding,
            pointers.tail_mask,
            pointers.ranges,
            pointers.index_lens,
            pointers.compressed_index_lens,
        ] = self.extras.each().map(address);
        [pointers.q_pe, pointers.k_pe] =
            self.pe.each_ref().map(|it| it.as_ref().map_or(0, DeviceTensor::address));
        pointers.indices = address(&self.indices);
        pointers.compressed_k = self.compressed_k.as_ref().map_or(0, Rows::address);
        pointers.compressed_page_table = address(&self.compressed_page_table);
        pointers.compressed_indices = address(&self.compressed_indices);
        [pointers.q_scale, pointers.k_scale, pointers.v_scale] =
            self.scales.each_ref().map(address);
        pointers.score_offsets = address(&self.score_offsets);
        pointers.bias = self.bias_32.as_ref().map_or(bias_16, DeviceTensor::address);
        pointers.mask = self.mask.as_ref().map_or(0, DeviceTensor::address);
        pointers.scale = address(&self.scale);
        pointers.sinks = address(&self.sinks) | address(&self.sinks_16);
        pointers.alibi_slopes = address(&self.slopes);
        pointers.lse = address(&self.statistics.lse);
        pointers.row_max = address(&self.statistics.row_max);
        pointers.row_sum = address(&self.statistics.row_sum);
        pointers.skip_counts = address(&self.skip_counts);
        pointers
    }

    /// Reads the results, and poisons them again for the next run.
    pub fn take_outputs(&mut self, problem: &Problem) -> Result<Outputs> {
        fn take<T: Element>(buffer: &mut Buffer<T>, poison: T) -> fmha::Result<Vec<T>> {
            let elements = buffer.to_vec()?;
            buffer.write(&vec![poison; elements.len()])?;
            Ok(elements)
        }
        let statistic = |buffer: &mut Option<Buffer<f32>>| {
            buffer.as_mut().map(|buffer| take(buffer, POISON_F32)).transpose()
        };
        let skip_counts = self.skip_counts.as_ref().map(Buffer::to_vec).transpose()?;
        Ok(Outputs {
            skip_counts: skip_counts.and_then(|counts| counts.try_into().ok()),
            problem: problem.clone(),
            cu_seqlens_q: self.cu_seqlens_q.as_ref().map(Buffer::to_vec).transpose()?,
            out: HostTensor { buffer: take(&mut self.out.buffer, POISON)?, lead: self.out.lead },
            statistics: Statistics {
                lse: statistic(&mut self.statistics.lse)?,
                row_max: statistic(&mut self.statistics.row_max)?,
                row_sum: statistic(&mut self.statistics.row_sum)?,
            },
        })
    }
}
