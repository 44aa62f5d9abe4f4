//! Functions on lists and maps.

use std::collections::HashSet;

use super::{Args, EvalResult, Function};
use crate::expr::EvalBudget;
use crate::record::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    Function::either("size", 1..=1, size).in_constant_time(),
    Function::method("reverse", 1..=1, |args| match &args.values[0] {
        Value::Text(text) => Ok(Value::Text(text.chars().rev().collect())),
        Value::List(items) => Ok(Value::List(items.iter().rev().cloned().collect())),
        _ => Err(args.wrong_type(0, "a string or a list")),
    }),
    Function::method("keys", 1..=1, |args| {
        Ok(Value::List(args.map(0)?.fields().iter().map(|field| Value::Text(field.0.clone())).collect()))
    }),
    Function::method("values", 1..=1, |args| {
        Ok(Value::List(args.map(0)?.fields().iter().map(|field| field.1.clone()).collect()))
    }),
    Function::global("merge", 2..=2, |args| {
        Ok(Value::Map(args.map(0)?.fields().iter().chain(args.map(1)?.fields()).cloned().collect()))
    }),
    Function::method("sum", 1..=1, |args| {
        let mut numbers = args.list(0)?.iter().filter(|item| !item.is_null());
        numbers.try_fold(Value::Int(0), |sum, item| sum.add(item)).map_err(|error| args.error(error))
    }),
    Function::method("sort", 1..=1, |args| {
        let sorted = sort(&args.list(0)?.iter().collect::<Vec<_>>(), args.budget).map_err(|error| args.error(error))?;
        Ok(Value::List(sorted.into_iter().cloned().collect()))
    }),
    Function::method("distinct", 1..=1, distinct),
    Function::method("flatten", 1..=2, |args| {
        let depth = if args.has(1) { args.int(1)? } else { 1 };
        let depth = depth.try_into().map_err(|_| args.error("the depth is negative"))?;
        let mut flat = Vec::new();
        flatten(args.list(0)?, depth, &mut flat, args.budget)?;
        Ok(Value::List(flat.into()))
    }),
    Function::method("slice", 3..=3, slice).in_constant_time(),
    Function::global("range", 1..=1, |args| {
        let count = args.int(0)?.max(0);
        args.budget.spend(usize::try_from(count).unwrap_or(usize::MAX).saturating_mul(2))?;
        Ok(Value::List((0..count).map(Value::Int).collect()))
    }),
];

fn size(args: &Args<'_>) -> EvalResult {
    let size = match &args.values[0] {
        Value::Text(text) => args.budget.spend_bytes(text.len()).map(|()| text.chars().count())?,
        Value::Bytes(bytes) => bytes.len(),
        Value::List(items) => items.len(),
        Value::Map(map) => map.fields().len(),
        _ => return Err(args.wrong_type(0, "a string, bytes, a list or a map")),
    };
    Ok(Value::Int(size as i64))
}

/// A stable merge sort. The standard one cannot stop at an error, and may panic when items have no common order.
fn sort<'a>(items: &[&'a Value], budget: &EvalBudget) -> EvalResult<Vec<&'a Value>> {
    if items.len() < 2 {
        return Ok(items.to_vec());
    }
    budget.spend(items.len())?;
    let (left, right) = items.split_at(items.len() / 2);
    let (left, right) = (sort(left, budget)?, sort(right, budget)?);
    let (mut merged, mut l, mut r) = (Vec::with_capacity(items.len()), 0, 0);
    while let (Some(&a), Some(&b)) = (left.get(l), right.get(r)) {
        budget.spend_bytes(a.weight().min(b.weight()))?;
        if a.compare(b)?.is_le() {
            merged.push(a);
            l += 1;
        } else {
            merged.push(b);
            r += 1;
        }
    }
    merged.extend(left[l..].iter().chain(&right[r..]));
    Ok(merged)
}

fn distinct(args: &Args<'_>) -> EvalResult {
    args.budget.spend_walk(&args.values[0])?;
    let (mut seen, mut kept) = (HashSet::new(), Vec::new());
    for item in args.list(0)?.iter() {
        let mut key = Vec::new();
        identify(item, &mut key)?;
        if seen.insert(key) {
            kept.push(item.clone());
        }
    }
    Ok(Value::List(kept.into()))
}

/// Appends bytes that equal values share: a number's kind and a map's order leave no trace in them.
fn identify(value: &Value, out: &mut Vec<u8>) -> EvalResult<()> {
    let start = out.len();
    match value {
        Value::List(items) => items.iter().try_for_each(|item| identify(item, out))?,
        Value::Map(map) => {
            let mut fields: Vec<_> = map.fields().iter().collect();
            fields.sort_by_key(|field| &field.0);
            for (name, item) in fields {
                identify(&Value::Text(name.clone()), out)?;
                identify(item, out)?;
            }
        }
        _ => drop(value.write_key(out)?),
    }
    out.extend((out.len() - start).to_le_bytes());
    out.extend(if value.to_double().is_some() { "number" } else { value.type_name() }.bytes());
    Ok(())
}

fn flatten(items: &[Value], depth: u64, flat: &mut Vec<Value>, budget: &EvalBudget) -> EvalResult<()> {
    budget.spend(items.len())?;
    for item in items {
        match item {
            Value::List(inner) if depth > 0 => flatten(inner, depth - 1, flat, budget)?,
            _ => flat.push(item.clone()),
        }
    }
    Ok(())
}

fn slice(args: &Args<'_>) -> EvalResult {
    let (items, start, end) = (args.list(0)?, args.int(1)?, args.int(2)?);
    let range = usize::try_from(start).ok().zip(usize::try_from(end).ok());
    let part = range.and_then(|(start, end)| items.get(start..end)).ok_or_else(|| {
        args.error(format!("{start} to {end} is out of range: the size of the list is {}", items.len()))
    })?;
    args.budget.spend(part.len())?;
    Ok(Value::List(part.to_vec().into()))
}
