//! Reads and makes PyTorch's tensors through DLPack's C table.
//!
//! A tensor of ours has an address that is never followed. Its high bits are a slot of a table that
//! holds the storage, and its low bits are the offset in bytes. PyTorch calls the deleter when the
//! last view is gone.
#![allow(unsafe_code, reason = "DLPack is a C interface")]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use teletensor::{DType, Error, ErrorKind};
use tensor_ir::{Layout, MAX_RANK};

use crate::error::exception;
use crate::session::Session;
use crate::storage::Storage;
use crate::torch::{DTYPES, Torch};
use crate::view::View;

/// The bits of an address that are the offset, which bound a storage to 1 TiB.
pub const OFFSET_BITS: u32 = 40;
const CPU: i32 = 1;
/// The device type that PyTorch maps to `PrivateUse1`.
const EXTENSION: i32 = 12;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: usize,
    device_type: i32,
    device_index: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`, and after it the arrays that it points to.
#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    flags: u64,
    tensor: Description,
    shape: [i64; MAX_RANK],
    strides: [i64; MAX_RANK],
}

/// `DLPackExchangeAPI`, up to the last function that is used.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Exchange {
    version: [u32; 2],
    unused: [usize; 3],
    to_object: Option<unsafe extern "C" fn(*mut Managed, *mut *mut PyObject) -> c_int>,
    describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Description) -> c_int>,
}

impl Exchange {
    pub fn of(tensor_class: &Bound<'_, PyAny>) -> PyResult<Self> {
        let capsule = tensor_class.getattr("__dlpack_c_exchange_api__")?;
        // SAFETY: this takes any object, and checks its type and its name.
        let table =
            unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr()) };
        if table.is_null() {
            return Err(PyErr::fetch(capsule.py()));
        }
        // SAFETY: a capsule of that name holds a static table, which starts with its version.
        let [major, minor] = unsafe { *table.cast::<[u32; 2]>() };
        if major != 1 {
            let message = format!("this PyTorch has DLPack {major}.{minor}, and 1.x is needed");
            return Err(PyRuntimeError::new_err(message));
        }
        // SAFETY: this is the layout of all tables of version 1.
        Ok(unsafe { *table.cast::<Self>() })
    }
}

/// What a tensor of PyTorch is, if its dtype and rank are native.
pub enum Imported {
    Device(View),
    Host { address: usize, dtype: DType, layout: Layout },
}

/// `tensor` must be a `torch.Tensor`.
#[inline]
pub fn import(torch: &Torch, tensor: &Bound<'_, PyAny>) -> Option<Imported> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: the function checks the object's type, and the thread is attached.
    if unsafe { torch.exchange.describe?(tensor.as_ptr(), found.as_mut_ptr()) } != 0 {
        PyErr::take(tensor.py());
        return None;
    }
    // SAFETY: it has succeeded, and so filled this.
    let found = unsafe { found.assume_init() };
    let is_it = |(dtype, _, code): &&(DType, &str, u8)| {
        *code == found.code && dtype.size() * 8 == usize::from(found.bits)
    };
    let dtype = DTYPES.iter().find(is_it)?.0;
    let rank = usize::try_from(found.rank).ok().filter(|rank| *rank <= MAX_RANK)?;
    // SAFETY: both arrays have `rank` numbers, and live as long as the tensor keeps its shape.
    let axis = |dim| unsafe { (*found.shape.add(dim) as usize, *found.strides.add(dim) as usize) };
    let mut layout = Layout::of(0, (0..rank).map(axis));
    let address = found.data + found.byte_offset as usize;
    match found.device_type {
        CPU => Some(Imported::Host { address, dtype, layout }),
        // PyTorch gives no address for a tensor without elements.
        EXTENSION if layout.dims().contains(&0) => {
            let session = Session::at(usize::try_from(found.device_index).ok()?).ok()?;
            Some(Imported::Device(View { storage: Storage::new(&session, 0).ok()?, dtype, layout }))
        }
        EXTENSION => {
            let offset = address & ((1 << OFFSET_BITS) - 1);
            layout.offset = offset / dtype.size();
            let storage = storage_at(address).filter(|_| offset.is_multiple_of(dtype.size()))?;
            Some(Imported::Device(View { storage, dtype, layout }))
        }
        _ => None,
    }
}

/// The bytes of a contiguous CPU tensor that has `view`'s size and dtype.
fn host_bytes(tensor: &Bound<'_, PyAny>, view: &View) -> PyResult<*mut [u8]> {
    let start = match import(Torch::get()?, tensor) {
        Some(Imported::Host { .. }) if view.numel() == 0 => ptr::dangling_mut(),
        Some(Imported::Host { address, dtype, layout })
            if address != 0
                && dtype == view.dtype
                && layout.numel() == view.numel()
                && layout.is_contiguous() =>
        {
            ptr::with_exposed_provenance_mut(address)
        }
        _ => return Err(PyValueError::new_err("the CPU's tensor is strided, or does not match")),
    };
    Ok(ptr::slice_from_raw_parts_mut(start, view.numel() * view.dtype.size()))
}

/// Lends out those bytes. `work` must not call Python.
pub fn read_host<T>(
    tensor: &Bound<'_, PyAny>,
    view: &View,
    work: impl FnOnce(&[u8]) -> T,
) -> PyResult<T> {
    // SAFETY: the tensor is alive and has these bytes, and no Python runs meanwhile.
    host_bytes(tensor, view).map(|bytes| work(unsafe { &*bytes }))
}

/// As [`read_host`], for a tensor that is to be filled.
pub fn write_host(
    tensor: &Bound<'_, PyAny>,
    view: &View,
    work: impl FnOnce(&mut [u8]),
) -> PyResult<()> {
    // SAFETY: as above, and the program has given the tensor to be written.
    host_bytes(tensor, view).map(|bytes| work(unsafe { &mut *bytes }))
}

/// A new tensor of PyTorch for `view`, which starts where its storage does.
pub fn export<'py>(py: Python<'py>, torch: &Torch, view: View) -> PyResult<Bound<'py, PyAny>> {
    let View { storage, dtype, layout } = view;
    let to_object = torch.exchange.to_object;
    let to_object = to_object.ok_or_else(|| PyRuntimeError::new_err("DLPack makes no tensors"))?;
    let device_index = storage.session.index as i32;
    let tensor = Description {
        data: slots().insert(storage).map_err(exception)? << OFFSET_BITS,
        device_type: EXTENSION,
        device_index,
        code: DTYPES.iter().find(|it| it.0 == dtype).map_or(0, |it| it.2),
        bits: dtype.size() as u8 * 8,
        lanes: 1,
        rank: layout.dims().len() as i32,
        shape: ptr::null(),
        strides: ptr::null(),
        byte_offset: 0,
    };
    let padded = |all: &[usize]| std::array::from_fn(|dim| all.get(dim).map_or(0, |it| *it as i64));
    let managed = Box::into_raw(Box::new(Managed {
        version: [1, 0],
        context: ptr::null_mut(),
        deleter: delete,
        flags: 0,
        tensor,
        shape: padded(layout.dims()),
        strides: padded(layout.strides()),
    }));
    let mut object = ptr::null_mut();
    // SAFETY: `managed` is valid until its deleter runs, and PyTorch takes it over. The object is a
    // new reference, or null with an exception set.
    unsafe {
        (*managed).tensor.shape = (&raw const (*managed).shape).cast();
        (*managed).tensor.strides = (&raw const (*managed).strides).cast();
        to_object(managed, &mut object);
        Bound::from_owned_ptr_or_err(py, object)
    }
}

/// PyTorch calls this on any thread, with or without the GIL.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: `export` has made this box, and it is deleted once.
    let managed = unsafe { Box::from_raw(managed) };
    let storage = slots().remove(managed.tensor.data >> OFFSET_BITS);
    drop(storage);
}

/// The storages that PyTorch holds. Slots count from 1, so that no address is null.
struct Slots {
    storages: Vec<Option<Arc<Storage>>>,
    free: Vec<usize>,
}

impl Slots {
    fn insert(&mut self, storage: Arc<Storage>) -> Result<usize, Error> {
        const LIMIT: usize = (1 << (63 - OFFSET_BITS)) - 1;
        if let Some(slot) = self.free.pop() {
            self.storages[slot - 1] = Some(storage);
            return Ok(slot);
        }
        if self.storages.len() == LIMIT {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("{LIMIT} storages are alive")));
        }
        self.storages.push(Some(storage));
        Ok(self.storages.len())
    }

    fn remove(&mut self, slot: usize) -> Option<Arc<Storage>> {
        self.free.push(slot);
        self.storages[slot - 1].take()
    }
}

#[inline]
fn slots() -> MutexGuard<'static, Slots> {
    static SLOTS: Mutex<Slots> = Mutex::new(Slots { storages: Vec::new(), free: Vec::new() });
    SLOTS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
fn storage_at(address: usize) -> Option<Arc<Storage>> {
    slots().storages.get((address >> OFFSET_BITS).checked_sub(1)?)?.clone()
}

/// Holds the table's lock across a fork, so that the child never finds it taken by a lost thread.
/// Python's own hooks would not do: it frees other threads' tensors before those of the child run.
#[cfg(unix)]
pub fn lock_across_forks() {
    unsafe extern "C" {
        safe fn pthread_atfork(
            prepare: extern "C" fn(),
            parent: extern "C" fn(),
            child: extern "C" fn(),
        ) -> c_int;
    }
    thread_local! {
        static HELD: std::cell::Cell<Option<MutexGuard<'static, Slots>>> =
            const { std::cell::Cell::new(None) };
    }
    extern "C" fn lock() {
        HELD.set(Some(slots()));
    }
    extern "C" fn unlock() {
        HELD.take();
    }
    pthread_atfork(lock, unlock, unlock);
}

#[pyfunction]
pub fn allocate(py: Python<'_>, nbytes: usize, device: usize) -> PyResult<Bound<'_, PyAny>> {
    crate::graph::forbid_replay();
    let view = View::empty(&Session::at(device)?, DType::U8, Layout::packed(&[nbytes]))?;
    export(py, Torch::get()?, view)
}

#[pyfunction]
pub fn grow(py: Python<'_>, data_ptr: usize, nbytes: usize) -> PyResult<Bound<'_, PyAny>> {
    crate::graph::forbid_replay();
    let storage = storage_at(data_ptr).filter(|_| data_ptr.trailing_zeros() >= OFFSET_BITS);
    let storage = storage.ok_or_else(|| PyRuntimeError::new_err("this storage cannot grow"))?;
    storage.grow(nbytes)?;
    export(py, Torch::get()?, View { storage, dtype: DType::U8, layout: Layout::packed(&[nbytes]) })
}
