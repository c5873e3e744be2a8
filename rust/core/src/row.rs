//! Rows in memory. A [`Row`] cannot outlive the view that gave it.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use crate::dtype::Dtype;
use crate::layout::{Field, Header, MAX_ROW_BYTES, Place};
use crate::racy;

/// What padding is read from. Atomics keep it out of the binary and make it fit for `racy`.
static ZEROS: [AtomicU64; MAX_ROW_BYTES / 8] = [const { AtomicU64::new(0) }; MAX_ROW_BYTES / 8];

/// A place in a map, for tables that live beside the map. Nothing can be read through it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address(pub *const u8);

// SAFETY: it is only a number.
unsafe impl Send for Address {}
// SAFETY: as above.
unsafe impl Sync for Address {}

impl Address {
    #[inline]
    pub fn plus(self, bytes: usize) -> Address {
        Address(self.0.wrapping_add(bytes))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Row<'view>(NonNull<u8>, PhantomData<&'view AtomicU64>);

// SAFETY: a row is only read, and through `racy`.
unsafe impl Send for Row<'_> {}
// SAFETY: as above.
unsafe impl Sync for Row<'_> {}

impl<'view> Row<'view> {
    /// # Safety
    /// A whole row starts there, aligned to 8, and stays readable for `'view`.
    #[inline]
    pub unsafe fn at(address: Address) -> Row<'view> {
        // SAFETY: a readable address is not null.
        Row(unsafe { NonNull::new_unchecked(address.0.cast_mut()) }, PhantomData)
    }

    /// A row of zeros, for any layout.
    #[inline]
    pub fn zeros() -> Row<'view> {
        Row(NonNull::from(&ZEROS).cast(), PhantomData)
    }

    /// # Safety
    /// Another row of the same view starts that many bytes from this one.
    #[inline]
    pub unsafe fn offset(self, bytes: isize) -> Row<'view> {
        // SAFETY: the caller's promise.
        Row(unsafe { self.0.offset(bytes) }, PhantomData)
    }

    #[inline]
    pub fn address(self) -> Address {
        Address(self.0.as_ptr())
    }

    #[inline]
    pub fn header(self) -> Header {
        // SAFETY: every row starts with an aligned header.
        Header(unsafe { racy::word(self.0.as_ptr()) })
    }

    /// One element of a field that lives in the row.
    ///
    /// # Safety
    /// `field` is of the row's layout.
    #[inline(always)]
    pub unsafe fn element(self, field: &Field, element: usize) -> f64 {
        let (Place::Row { offset }, size) = (field.place, field.dtype.size()) else { return 0.0 };
        assert!(element * size < field.size());
        let (start, mut bytes) = (self.address().plus(offset + element * size).0, [0; 8]);
        // SAFETY: the layout keeps the field within the row, and each element aligned.
        unsafe {
            if field.dtype == Dtype::Float64 {
                return f64::from_bits(racy::word(start));
            }
            racy::read(start, &mut bytes[..size]);
        }
        field.dtype.load(&bytes[..size]).float()
    }
}

/// Rows that follow each other in memory.
#[derive(Clone, Copy)]
pub struct Run<'view> {
    first: Address,
    count: usize,
    row_size: usize,
    view: PhantomData<&'view AtomicU64>,
}

impl<'view> Run<'view> {
    /// # Safety
    /// As [`Row::at`], for each of `count` rows.
    #[inline]
    pub unsafe fn at(first: Address, count: usize, row_size: usize) -> Run<'view> {
        Run { first, count, row_size, view: PhantomData }
    }

    #[inline]
    pub fn rows(self) -> impl ExactSizeIterator<Item = Row<'view>> + DoubleEndedIterator {
        // SAFETY: the promise that it was made with.
        (0..self.count).map(move |index| unsafe { Row::at(self.first.plus(index * self.row_size)) })
    }

    pub fn region(self) -> crate::os::Region<'view> {
        // SAFETY: as above.
        unsafe { crate::os::Region::at(self.first.0, self.count * self.row_size) }
    }
}
