//! The buffers and streams of `cust` as arguments of a run.

use cust::memory::{DeviceBuffer, DeviceCopy, DeviceSlice};

use crate::device::Origin;
use crate::{Element, StreamRef, View, ViewMut};

impl<'a, T: Element + DeviceCopy> From<&'a DeviceSlice<T>> for View<'a> {
    fn from(slice: &'a DeviceSlice<T>) -> Self {
        let address = slice.as_device_ptr().as_raw();
        Self::new::<T>(address, slice.len(), Origin::ForeignMemory(address))
    }
}

impl<'a, T: Element + DeviceCopy> From<&'a mut DeviceSlice<T>> for ViewMut<'a> {
    fn from(slice: &'a mut DeviceSlice<T>) -> Self {
        Self(View::from(&*slice))
    }
}

impl<'a, T: Element + DeviceCopy> From<&'a DeviceBuffer<T>> for View<'a> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        Self::from(&**buffer)
    }
}

impl<'a, T: Element + DeviceCopy> From<&'a mut DeviceBuffer<T>> for ViewMut<'a> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        Self::from(&mut **buffer)
    }
}

impl<'a> From<&'a cust::stream::Stream> for StreamRef<'a> {
    fn from(stream: &'a cust::stream::Stream) -> Self {
        let handle = fmha_driver::Stream(stream.as_inner().expose_provenance());
        Self::new(handle, Origin::ForeignStream(handle))
    }
}
