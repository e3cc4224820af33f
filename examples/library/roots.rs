//! Calls a library from Rust: the square roots of the arguments, by ../newton.pir.
//!
//!   pir-compile ../newton.pir -o libnewton.so
//!   rustc --edition 2021 roots.rs -L . -C link-arg=-Wl,-rpath,'$ORIGIN'
//!   ./roots 2 9 -16

use std::error::Error;
use std::ffi::{c_char, c_int, c_void, CStr};
use std::{env, mem, ptr, slice};

#[repr(C)]
struct DLTensor {
    data: *const c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

const CPU: [i32; 2] = [1, 0];
const FLOAT: u8 = 2;

#[link(name = "newton")]
extern "C" {
    fn pir_open(options: *const c_void, model: *mut *mut c_void) -> c_int;
    fn pir_close(model: *mut c_void);
    fn pir_runner_new(model: *mut c_void, runner: *mut *mut c_void) -> c_int;
    fn pir_runner_free(runner: *mut c_void);
    fn pir_run(runner: *mut c_void, inputs: *const DLTensor, count: usize, outputs: *mut DLTensor, room: usize) -> c_int;
    fn pir_error(runner: *const c_void) -> *const c_char;
}

struct Newton {
    runner: *mut c_void,
}

impl Newton {
    fn open() -> Result<Newton, String> {
        let (mut model, mut newton) = (ptr::null_mut(), Newton { runner: ptr::null_mut() });
        newton.check(unsafe { pir_open(ptr::null(), &mut model) })?;
        let status = unsafe { pir_runner_new(model, &mut newton.runner) };
        unsafe { pir_close(model) }; // the runner keeps it
        newton.check(status)?;
        Ok(newton)
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        match status {
            0 => Ok(()),
            _ => Err(unsafe { CStr::from_ptr(pir_error(self.runner)) }.to_string_lossy().into_owned()),
        }
    }

    /// The roots are the runner's, so the borrow keeps them from outliving its next run.
    fn roots(&mut self, numbers: &[f32]) -> Result<(&[f32], i64), String> {
        let shape = [numbers.len() as i64];
        let input = DLTensor {
            data: numbers.as_ptr().cast(),
            device: CPU,
            ndim: 1,
            code: FLOAT,
            bits: 32,
            lanes: 1,
            shape: shape.as_ptr(),
            strides: ptr::null(),
            byte_offset: 0,
        };
        let mut outputs: [DLTensor; 2] = unsafe { mem::zeroed() };
        self.check(unsafe { pir_run(self.runner, &input, 1, outputs.as_mut_ptr(), 2) })?;
        let [roots, trips] = outputs;
        Ok(unsafe { (slice::from_raw_parts(roots.data.cast(), *roots.shape as usize), *trips.data.cast()) })
    }
}

impl Drop for Newton {
    fn drop(&mut self) {
        unsafe { pir_runner_free(self.runner) }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let numbers = env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<f32>, _>>()?;
    let mut newton = Newton::open()?;
    let (roots, trips) = newton.roots(&numbers)?;
    println!("{roots:?} after {trips} trips");
    Ok(())
}
