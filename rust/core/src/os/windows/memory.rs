//! Shared memory, and advice about mapped pages.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use memmap2::{MmapOptions, MmapRaw};
use windows_sys::Win32::Storage::FileSystem::{FILE_ATTRIBUTE_TEMPORARY, FILE_FLAG_DELETE_ON_CLOSE};
use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
use windows_sys::Win32::System::ProcessStatus::{GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::os::DiskReads;

/// A temporary file, which Windows keeps in memory while there is room, and removes when its last handle is closed.
pub struct SharedMemory {
    pub file: File,
    /// Where other processes can open it while its creator has it.
    pub path: PathBuf,
}

impl SharedMemory {
    pub fn new() -> io::Result<SharedMemory> {
        use std::os::windows::fs::OpenOptionsExt;
        let mut options = File::options();
        options.read(true).write(true).create_new(true);
        options.attributes(FILE_ATTRIBUTE_TEMPORARY).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
        let made = tempfile::Builder::new().prefix("rollstore-").disable_cleanup(true).make(|name| options.open(name));
        made.map(tempfile::NamedTempFile::into_parts)
            .map(|(file, path)| SharedMemory { file, path: path.to_path_buf() })
    }

    /// Opens what another has made. It lasts for as long as anyone has it open.
    pub fn open(path: &Path) -> io::Result<SharedMemory> {
        Ok(SharedMemory { file: File::options().read(true).write(true).open(path)?, path: path.into() })
    }
}

/// The writable map under a ring.
pub struct WritableView(MmapRaw);

impl WritableView {
    pub fn new(file: &File, size: usize) -> io::Result<WritableView> {
        MmapOptions::new().len(size).map_raw(file).map(WritableView)
    }

    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// Writes the changed pages among the first `size` bytes to the file.
    pub fn write_back(&self, size: usize) -> io::Result<()> {
        self.0.flush_async_range(0, size)
    }
}

/// Shared memory is a file here, so the room for it counts as well.
pub fn memory_limit() -> u64 {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure states its size.
    let physical =
        super::check(unsafe { GlobalMemoryStatusEx(&mut status) }).map_or(u64::MAX, |()| status.ullTotalPhys);
    physical.min(super::free_space(&std::env::temp_dir()).unwrap_or(u64::MAX))
}

/// Windows counts faults that read the disk together with those that do not. So advice goes on until pages are mapped.
pub fn disk_reads() -> DiskReads {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: the size is that of `counters`.
    unsafe { GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size_of_val(&counters) as u32) };
    DiskReads { major_faults: counters.PageFaultCount.into(), bytes: 0 }
}

/// Starts reading mapped bytes from the disk, without waiting for them.
pub fn will_need(start: *const u8, size: usize) {
    let range = WIN32_MEMORY_RANGE_ENTRY { VirtualAddress: start.cast_mut().cast(), NumberOfBytes: size };
    // SAFETY: it changes no memory, and the kernel checks the range.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0) };
}

pub fn populate(start: *const u8, size: usize) {
    will_need(start, size);
}

pub(in crate::os) fn expect_random_access(_start: *const u8, _size: usize) {}

pub fn prefer_huge_pages(_start: *const u8, _size: usize) {}

pub fn make_huge(_start: *const u8, _size: usize) {}
