//! Takes a kept value apart, so that its buffer exports can end where no user code may run.
//!
//! Plain containers, views and arrays run nothing when they end, as long as all that they hold has
//! another reference. So whoever pins that may drop the value on any thread.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFunction, PyList, PyMemoryView, PyTuple};

/// How many objects are looked into, which also ends a cycle.
const MOST_PARTS: usize = 1024;

/// What has to outlive a value.
#[derive(Default)]
pub struct Pins {
    pub objects: Vec<Py<PyAny>>,
    /// Dropping the value may end a buffer export.
    pub frees_export: bool,
}

pub fn pin(value: &Bound<'_, PyAny>) -> Pins {
    let (mut pins, mut left, mut pending) = (Pins::default(), MOST_PARTS, vec![value.clone()]);
    while let Some(object) = pending.pop() {
        match parts(&object, left) {
            Ok(Some(parts)) if parts.len() <= left => {
                left -= parts.len();
                pins.frees_export |= object.is_exact_instance_of::<PyMemoryView>();
                pending.extend(parts);
            }
            _ => pins.objects.push(object.unbind()),
        }
    }
    pins
}

/// What `object` holds, if its own end runs no user code. Of more than `most`, one more is given.
fn parts<'py>(object: &Bound<'py, PyAny>, most: usize) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
    let (py, most) = (object.py(), most + 1);
    if let Ok(tuple) = object.cast_exact::<PyTuple>() {
        return Ok(Some(tuple.iter().take(most).collect()));
    } else if let Ok(list) = object.cast_exact::<PyList>() {
        return Ok(Some(list.iter().take(most).collect()));
    } else if let Ok(dict) = object.cast_exact::<PyDict>() {
        let (keys, values) = (dict.keys(), dict.values());
        return Ok(Some(keys.iter().chain(values).take(most).collect()));
    }
    let [array, weak_count] = lookups(py)?;
    let is_view = object.is_exact_instance_of::<PyMemoryView>();
    if !is_view && !object.is_exact_instance(array) {
        return Ok(None);
    }
    if weak_count.call1((object,))?.is_truthy()? {
        return Ok(None);
    }
    if is_view {
        // From 3.12 on, a class can export its buffer in Python, and is told when that ends.
        let exporter = object.getattr("obj")?;
        let class = exporter.get_type();
        let release = class.getattr_opt("__release_buffer__")?;
        let is_told = release.is_some_and(|it| it.is_instance_of::<PyFunction>())
            || class.name()? == "_buffer_wrapper";
        return Ok((!is_told).then(|| vec![exporter]));
    }
    let dtype = object.getattr("dtype")?;
    let holds_objects = dtype.getattr("hasobject")?.is_truthy()?;
    let base = object.getattr("base")?;
    Ok((!holds_objects).then(|| vec![dtype, base]))
}

/// NumPy's array type, and `weakref.getweakrefcount`. The module finds them as it loads, since
/// nothing can be imported at exit.
pub fn lookups(py: Python<'_>) -> PyResult<[&Bound<'_, PyAny>; 2]> {
    static ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static WEAK_COUNT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    Ok([
        ARRAY.import(py, "numpy", "ndarray")?,
        WEAK_COUNT.import(py, "weakref", "getweakrefcount")?,
    ])
}
