//! Compiles `torch.cpp` against the installed PyTorch, and loads it into this process.

use std::ffi::c_void;
use std::path::Path;
use std::process::{self, Command};
use std::{env, fs, ptr};

use anyhow::{Context, Result, bail, ensure};
use gpu_tether_cuda::cudarc::driver::sys::CUstream;
use libloading::Library;

use super::super::super::cost::pytorch::Mode;
use super::raw::Stream;

/// PyTorch's caching allocator, called with no Python in the way.
pub struct Torch {
    alloc: unsafe extern "C" fn(*mut *mut c_void, usize, CUstream) -> bool,
    free: unsafe extern "C" fn(*mut c_void) -> bool,
    set_expandable: extern "C" fn(bool) -> bool,
    empty_cache: extern "C" fn() -> bool,
}

impl Torch {
    /// The error says why there is no PyTorch to compare with.
    pub fn load() -> Result<Self> {
        for name in [
            "PYTORCH_ALLOC_CONF",
            "PYTORCH_CUDA_ALLOC_CONF",
            "PYTORCH_NO_CUDA_MEMORY_CACHING",
        ] {
            ensure!(
                env::var_os(name).is_none(),
                "{name} is set, so its allocator is not the default"
            );
        }
        let python = env::var_os("PYTHON").unwrap_or("python3".into());
        let flags = output_of(Command::new(python).args(["-c", include_str!("torch_flags.py")]))?;
        let folder = env::temp_dir().join(format!("gpu-tether-bench-{}", process::id()));
        fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let library = compile(&folder, &flags);
        fs::remove_dir_all(&folder)?;

        // PyTorch cannot be unloaded.
        let library = Box::leak(Box::new(library?));
        // SAFETY: these are the signatures in `torch.cpp`.
        unsafe {
            ensure!(
                library.get::<extern "C" fn() -> bool>("peer_init")?(),
                "its allocator did not start"
            );
            Ok(Self {
                alloc: *library.get("peer_alloc")?,
                free: *library.get("peer_free")?,
                set_expandable: *library.get("peer_set_expandable")?,
                empty_cache: *library.get("peer_empty_cache")?,
            })
        }
    }

    /// No other cache may be in use.
    pub fn cache(&self, mode: Mode) -> Result<Cache<'_>> {
        let is_set = (self.set_expandable)(mode == Mode::Expandable);
        ensure!(is_set, "PyTorch refused the setting `expandable_segments`");
        Ok(Cache(self))
    }
}

fn compile(folder: &Path, flags: &str) -> Result<Library> {
    let (source, library) = (folder.join("torch.cpp"), folder.join("libpeer.so"));
    fs::write(&source, include_str!("torch.cpp"))?;
    let mut compiler = Command::new(env::var_os("CXX").unwrap_or("c++".into()));
    compiler
        .args(["-std=c++20", "-O2", "-shared", "-fPIC", "-o"])
        .args([&library, &source]);
    output_of(compiler.args(flags.lines()))?;
    // SAFETY: loading runs PyTorch's initializers, as any program that links it does.
    Ok(unsafe { Library::new(&library) }?)
}

/// A command's output, or else its first line about an error.
fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let line = complaint
            .lines()
            .find(|line| line.contains("error:"))
            .or(complaint.lines().last());
        bail!("{program} failed: {}", line.unwrap_or("it gave no reason"));
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// A spell of using the allocator, at whose end it gives its memory back.
pub struct Cache<'a>(&'a Torch);

impl Cache<'_> {
    #[inline]
    pub fn alloc(&self, bytes: usize, stream: &Stream<'_>) -> Result<Block<'_>> {
        let mut address = ptr::null_mut();
        // SAFETY: the output is valid, and the stream is live.
        let allocated = unsafe { (self.0.alloc)(&mut address, bytes, stream.handle) };
        ensure!(allocated, "PyTorch could not allocate");
        Ok(Block(self.0, address))
    }
}

impl Drop for Cache<'_> {
    fn drop(&mut self) {
        (self.0.empty_cache)();
    }
}

pub struct Block<'a>(&'a Torch, *mut c_void);

impl Drop for Block<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block came from this allocator, and is freed once.
        unsafe { (self.0.free)(self.1) };
    }
}
