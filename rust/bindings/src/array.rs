//! NumPy arrays through the C API. rust-numpy's own borrows take a process-wide lock, and accept Fortran order.

use std::ffi::{c_char, c_int, c_long};
use std::ptr::null_mut;

use numpy::npyffi::{self, NPY_TYPES, NpyTypes, PY_ARRAY_API, PyArrayObject, npy_intp};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{ffi, intern};
use rollstore_core::dtype::Dtype;

/// C's `long` has 32 bits on Windows.
const LONG: (Dtype, Dtype) =
    if size_of::<c_long>() == 8 { (Dtype::Int64, Dtype::Uint64) } else { (Dtype::Int32, Dtype::Uint32) };

/// NumPy's type numbers. Where two name one dtype, new arrays get the first, as `np.int64` and the like do.
const TYPES: [(NPY_TYPES, Dtype); 14] = [
    (NPY_TYPES::NPY_FLOAT, Dtype::Float32),
    (NPY_TYPES::NPY_DOUBLE, Dtype::Float64),
    (NPY_TYPES::NPY_BOOL, Dtype::Bool),
    (NPY_TYPES::NPY_LONG, LONG.0),
    (NPY_TYPES::NPY_LONGLONG, Dtype::Int64),
    (NPY_TYPES::NPY_UBYTE, Dtype::Uint8),
    (NPY_TYPES::NPY_INT, Dtype::Int32),
    (NPY_TYPES::NPY_BYTE, Dtype::Int8),
    (NPY_TYPES::NPY_SHORT, Dtype::Int16),
    (NPY_TYPES::NPY_USHORT, Dtype::Uint16),
    (NPY_TYPES::NPY_ULONG, LONG.1),
    (NPY_TYPES::NPY_UINT, Dtype::Uint32),
    (NPY_TYPES::NPY_HALF, Dtype::Float16),
    (NPY_TYPES::NPY_ULONGLONG, Dtype::Uint64),
];

/// A C-contiguous array in native byte order.
pub struct Array<'py>(Bound<'py, PyAny>);

impl<'py> Array<'py> {
    /// The value itself if it is such an array, else NumPy's conversion of it, with the dtype that NumPy finds.
    #[inline]
    pub fn of(value: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        let py = value.py();
        // SAFETY: the fields are read only of what is an array, and the conversion returns a new reference or null.
        unsafe {
            if npyffi::PyArray_CheckExact(py, value.as_ptr()) != 0 {
                let fields = &(*value.as_ptr().cast::<PyArrayObject>()).fields;
                if fields.flags & npyffi::NPY_ARRAY_C_CONTIGUOUS != 0
                    && (*fields.descr).fields.byteorder != b'>' as c_char
                {
                    return Ok(Array(value.clone()));
                }
            }
            let wanted = npyffi::NPY_ARRAY_C_CONTIGUOUS | npyffi::NPY_ARRAY_NOTSWAPPED | npyffi::NPY_ARRAY_ENSUREARRAY;
            let array = PY_ARRAY_API.PyArray_CheckFromAny(py, value.as_ptr(), null_mut(), 0, 0, wanted, null_mut());
            Bound::from_owned_ptr_or_err(py, array).map(Array)
        }
    }

    /// As `of`, and also for a tensor that is on a device, needs gradients, or has a dtype that NumPy lacks.
    #[inline]
    pub fn of_any_kind(value: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        static TO_NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // SAFETY: it is a live type. NumPy's own types, lists and numbers are not on the heap.
        let is_foreign = unsafe { ffi::PyType_GetFlags(value.get_type_ptr()) } & ffi::Py_TPFLAGS_HEAPTYPE != 0;
        if is_foreign && value.hasattr(intern!(value.py(), "detach"))? {
            // NumPy would get there too, in three times as long.
            match value.call_method0(intern!(value.py(), "numpy")) {
                Ok(array) => return Array::of(&array),
                Err(error) if !error.is_instance_of::<PyException>(value.py()) => return Err(error),
                Err(_) => {}
            }
        }
        Array::of(value).or_else(|error| {
            match error.is_instance_of::<PyException>(value.py()) && value.hasattr("detach")? {
                true => Array::of(&TO_NUMPY.import(value.py(), "rollstore.arrays", "to_numpy")?.call1((value,))?),
                false => Err(error),
            }
        })
    }

    #[inline]
    fn fields(&self) -> &npyffi::PyArrayObject_fields {
        // SAFETY: it is an array, which this keeps alive.
        unsafe { &(*self.0.as_ptr().cast::<PyArrayObject>()).fields }
    }

    pub fn object(&self) -> &Bound<'py, PyAny> {
        &self.0
    }

    /// `None` for strings, objects and the like.
    #[inline]
    pub fn dtype(&self) -> Option<Dtype> {
        // SAFETY: an array keeps its descriptor alive.
        let number = unsafe { (*self.fields().descr).fields.type_num };
        TYPES.iter().find(|&&(known, _)| known as c_int == number).map(|&(_, dtype)| dtype)
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        match self.fields().nd {
            0 => &[],
            // SAFETY: it has that many dimensions, none negative.
            axes => unsafe { std::slice::from_raw_parts(self.fields().dimensions.cast(), axes as usize) },
        }
    }

    /// Changes the 8 bytes at each offset, `with` the value beside it, in an array that is the caller's own.
    #[inline]
    pub fn update(&mut self, changes: impl Iterator<Item = (usize, u64)>, with: impl Fn(u64, u64) -> u64) {
        let (size, data) = (self.bytes().len(), self.fields().data);
        assert!(self.fields().flags & npyffi::NPY_ARRAY_WRITEABLE != 0);
        for (offset, value) in changes {
            assert!(offset + 8 <= size);
            // SAFETY: the bytes are in the array, which can be written, and the GIL is held.
            unsafe {
                let word = data.add(offset).cast::<u64>();
                word.write_unaligned(with(word.read_unaligned(), value));
            }
        }
    }

    /// The elements, or nothing if they are not numbers.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self.shape().iter().product::<usize>() * self.dtype().map_or(0, Dtype::size) {
            0 => &[],
            // SAFETY: it is contiguous. As with any NumPy function, a caller must not change it during the call.
            size => unsafe { std::slice::from_raw_parts(self.fields().data.cast(), size) },
        }
    }
}

/// A new array that owns its memory, and is filled from the start on.
pub struct Blank<'py> {
    array: Array<'py>,
    filled: usize,
    size: usize,
}

impl<'py> Blank<'py> {
    pub fn new(py: Python<'py>, dtype: Dtype, shape: &[usize]) -> PyResult<Blank<'py>> {
        // SAFETY: without an address, NumPy allocates.
        let array = Array(unsafe { make(py, null_mut(), dtype, shape, None, 0)? });
        Ok(Blank { array, filled: 0, size: shape.iter().product::<usize>() * dtype.size() })
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.size - self.filled);
        // SAFETY: there is room, and nobody else has the array yet.
        unsafe { self.array.fields().data.cast::<u8>().add(self.filled).copy_from(bytes.as_ptr(), bytes.len()) };
        self.filled += bytes.len();
    }

    pub fn finish(self) -> Bound<'py, PyAny> {
        assert_eq!(self.filled, self.size);
        self.array.0
    }
}

/// An array over memory that `owner` keeps alive. With `strides` it is a read-only view, and without, contiguous.
///
/// # Safety
/// Every element lies in that memory. Without `strides`, nothing but Python uses it from now on.
#[inline]
pub unsafe fn over<'py>(
    owner: &Bound<'py, PyAny>,
    start: *const u8,
    dtype: Dtype,
    shape: &[usize],
    strides: Option<&[usize]>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, flags) = (owner.py(), if strides.is_some() { 0 } else { npyffi::NPY_ARRAY_WRITEABLE });
    // SAFETY: the caller's promise. NumPy takes over the reference to the owner.
    unsafe {
        let array = make(py, start, dtype, shape, strides, flags)?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), owner.clone().into_ptr()) < 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}

/// # Safety
/// `start` is null, or every element lies in memory that outlives the array.
#[inline]
unsafe fn make<'py>(
    py: Python<'py>,
    start: *const u8,
    dtype: Dtype,
    shape: &[usize],
    strides: Option<&[usize]>,
    flags: c_int,
) -> PyResult<Bound<'py, PyAny>> {
    let (number, _) = TYPES.into_iter().find(|&(_, known)| known == dtype).expect("every dtype is listed");
    // SAFETY: NumPy only reads the shape and strides, and takes over the reference to the descriptor.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            PY_ARRAY_API.PyArray_DescrFromType(py, number as c_int),
            shape.len() as c_int,
            shape.as_ptr().cast::<npy_intp>().cast_mut(),
            strides.map_or(null_mut(), |strides| strides.as_ptr().cast::<npy_intp>().cast_mut()),
            start.cast_mut().cast(),
            flags,
            null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)
    }
}
