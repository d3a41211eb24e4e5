//! What a device can do, as far as the planning of launches depends on it.

use cubecl::features::{Plane, TypeUsage};
use cubecl::prelude::*;
use tensor_ir::DType;

/// With this, the offset of any element fits 32 bits.
const LARGEST_BUFFER: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speed {
    Software,
    Integrated,
    Discrete,
}

#[derive(Clone, Debug)]
pub struct Features {
    /// How many neighbouring threads can exchange values by shuffles: a power of two, up to 32.
    pub subgroup: usize,
    /// Whether a kernel can store one or two bytes. If not, it changes a word with atomics.
    pub has_narrow_stores: bool,
    pub has_f16_casts: bool,
    pub has_f64: bool,
    /// The dtypes whose square tiles it multiplies into `f32`, each with the side of a tile.
    pub tensor_cores: Vec<(DType, usize)>,
    pub shared_bytes: usize,
    pub max_bindings: usize,
    /// The bytes of the largest buffer that a kernel can take.
    pub buffer_limit: u64,
    /// The most iterations of one thread. With more, its dispatch would not be bounded; and lavapipe
    /// silently leaves a thread's loops after far fewer.
    pub loop_limit: usize,
    /// Whether the driver reports work as done that its watchdog has killed.
    pub hides_killed_work: bool,
    pub speed: Speed,
}

/// cubecl's name of a float dtype.
pub fn element(dtype: DType) -> ElemType {
    match dtype {
        DType::F16 => half::f16::elem_type_native(),
        DType::BF16 => half::bf16::elem_type_native(),
        DType::F64 => f64::elem_type_native(),
        _ => f32::elem_type_native(),
    }
}

impl Features {
    pub fn of(device: &DeviceProperties) -> Self {
        let stores = |element| device.type_usage(element).contains(TypeUsage::Buffer);
        let tile = |dtype| {
            let types = (element(dtype), element(dtype), element(DType::F32));
            let units = device.features.matmul.cmma.iter();
            let square = units.filter(|it| {
                (it.a_type, it.b_type, it.cd_type) == types && it.m == it.n && it.n == it.k
            });
            square
                .map(|it| (dtype, it.m as usize))
                .filter(|(_, side)| [8, 16].contains(side))
                .max_by_key(|it| it.1)
        };
        let mut features = Self {
            subgroup: 1,
            has_narrow_stores: stores(u8::elem_type_native()) && stores(u16::elem_type_native()),
            has_f16_casts: device.supports_type(element(DType::F16)),
            // Kernels reach the bits of an `f64` through a 64-bit integer.
            has_f64: stores(element(DType::F64)) && stores(u64::elem_type_native()),
            tensor_cores: [DType::F16, DType::BF16].into_iter().filter_map(tile).collect(),
            shared_bytes: device.hardware.max_shared_memory_size,
            max_bindings: device.hardware.max_bindings as usize,
            buffer_limit: device.memory.max_page_size.min(LARGEST_BUFFER),
            loop_limit: 1 << 20,
            hides_killed_work: false,
            speed: Speed::Discrete,
        };
        if device.features.plane.contains(Plane::Ops) {
            features.set_subgroup(device.hardware.plane_size_min as usize);
        }
        features
    }

    /// Takes the size of the smallest subgroup that the driver may choose.
    pub fn set_subgroup(&mut self, size: usize) {
        self.subgroup = 1 << size.clamp(1, 32).ilog2();
    }

    /// The side of the tiles of `dtype` that its tensor cores take.
    pub fn tile(&self, dtype: DType) -> Option<usize> {
        self.tensor_cores.iter().find(|(known, _)| *known == dtype).map(|(_, side)| *side)
    }

    /// The work of one dispatch, in multiply-adds. A slow device of its kind takes a few tenths of a
    /// second for it, which is far from any watchdog's limit.
    pub fn quantum(&self) -> u64 {
        match self.speed {
            Speed::Software => 1 << 29,
            Speed::Integrated => 1 << 33,
            Speed::Discrete => 1 << 36,
        }
    }

    /// How many times faster its tensor cores are, at the least.
    pub fn tensor_core_gain(&self) -> u64 {
        if self.speed == Speed::Software { 1 } else { 4 }
    }
}
