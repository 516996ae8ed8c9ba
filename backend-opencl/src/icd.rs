//! Lets handles cross from an older loader to one that knows `cl_khr_icd` 2.0.
//!
//! Under 2.0 an object has a second word, its dispatch data, which it inherits from its platform or
//! device and which a newer loader follows to a table of functions. An older loader starts the driver
//! and leaves that word null. A newer one in the same process, such as the copy in PyOpenCL's wheel,
//! then crashes on every object, its own included. The extension's setter comes too late, since the
//! older loader has had the devices made by the time it lists a platform.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use opencl3::platform::platform::{CL_PLATFORM_EXTENSIONS, get_platform_info};
use opencl3::types::{cl_device_id, cl_platform_id};

/// `CL_ICD2_TAG_KHR`, which such a driver has in place of its table's first function.
const TAG: usize = match usize::BITS {
    32 => u32::from_be_bytes(*b"CL31") as usize,
    _ => u64::from_be_bytes(*b"OPENCL31") as usize,
};

/// Where no loader has set the dispatch data, points it at the driver's own table. That is the one
/// through which the loader that left it null makes every call.
///
/// # Safety
/// The loader has listed `platform`, and `devices` are its own.
pub(crate) unsafe fn fill_dispatch_data(platform: cl_platform_id, devices: &[cl_device_id]) {
    let extensions = get_platform_info(platform, CL_PLATFORM_EXTENSIONS).map(String::from);
    if !extensions.is_ok_and(|all| all.split_whitespace().any(|it| it == "cl_khr_icd")) {
        return;
    }
    for &object in devices.iter().chain([&platform]) {
        let words = object.cast::<*mut c_void>();
        // SAFETY: with `cl_khr_icd` an object begins with the address of its driver's table, and with
        // the tag in that table the dispatch data comes next. Listed objects last for good.
        unsafe {
            let table = words.read();
            if table.cast::<usize>().read() == TAG {
                let (data, order) = (AtomicPtr::from_ptr(words.add(1)), Ordering::SeqCst);
                _ = data.compare_exchange(ptr::null_mut(), table, order, order);
            }
        }
    }
}
