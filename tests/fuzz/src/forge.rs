//! Saved state that is well-formed, but that nothing has saved.

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::input::Input;

/// Each edit names one value at any depth, and gives it a number or changes its shape.
pub fn forge<T: Serialize + DeserializeOwned>(state: &T, mut edits: Input<'_>) -> Option<T> {
    let mut state = Value::serialized(state).unwrap();
    for _ in 0..16 {
        if edits.0.is_empty() {
            break;
        }
        let mut place = usize::from(edits.u16()) % count(&mut state);
        edit(find(&mut state, &mut place)?, &mut edits);
    }
    state.deserialized().ok()
}

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Map(fields) => fields.iter_mut().map(|(_, field)| field).collect(),
        _ => Vec::new(),
    }
}

fn count(value: &mut Value) -> usize {
    1 + children(value).into_iter().map(count).sum::<usize>()
}

fn find<'a>(value: &'a mut Value, place: &mut usize) -> Option<&'a mut Value> {
    let Some(left) = place.checked_sub(1) else { return Some(value) };
    *place = left;
    children(value).into_iter().find_map(|child| find(child, place))
}

fn edit(value: &mut Value, input: &mut Input<'_>) {
    let (how, small) = (input.u8(), input.u8());
    match value {
        Value::Bool(flag) => *flag ^= true,
        Value::Bytes(bytes) => *bytes = input.take(small.into()).into(),
        Value::Array(items) if !items.is_empty() => {
            let at = usize::from(small) % items.len();
            match how % 3 {
                0 => _ = items.remove(at),
                1 => items.push(items[at].clone()),
                _ => items.swap(0, at),
            }
        }
        Value::Integer(_) | Value::Null => {
            *value = match how % 4 {
                0 => small.into(),
                1 => (u64::MAX >> (small % 64)).into(),
                2 => (i64::MIN >> (small % 64)).into(),
                _ => input.u64().into(),
            }
        }
        _ => *value = Value::Null,
    }
}
