//! Prints a Markdown table, a row at a time.

pub fn head<Name: ToString>(names: impl IntoIterator<Item = Name>) {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    println!("\n| {} |\n{}|", names.join(" | "), "|---".repeat(names.len()));
}

pub fn row(measure: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {measure} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

/// With about three digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|bound| value.abs() < **bound).count();
    format!("{value:.decimals$}")
}

/// The value that this share of the values is below.
pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}
