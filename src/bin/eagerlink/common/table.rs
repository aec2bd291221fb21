//! Aligned tables for people.

use std::fmt::{self, Display};

use unicode_width::UnicodeWidthStr;

use super::printable;

/// A table whose cells are safe to print, whatever they were made from. A column in which every
/// cell starts with a digit, or is `-`, is aligned to the right.
#[derive(Debug)]
pub struct Table {
    /// The headings, then the rows.
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.row(headings);
        table
    }

    /// Adds a row. For cells of mixed types, pass `[&a as &dyn Display, &b]`.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.rows.push(cells.into_iter().map(printable).collect());
    }

    fn column(&self, index: usize) -> impl Iterator<Item = &String> {
        self.rows.iter().filter_map(move |row| row.get(index))
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_figure =
            |cell: &String| cell == "-" || cell.starts_with(|c: char| c.is_ascii_digit());
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let layout: Vec<_> = (0..columns)
            .map(|index| {
                let width = self.column(index).map(|cell| cell.width()).max();
                (width.unwrap_or(0), self.column(index).skip(1).all(is_figure))
            })
            .collect();
        for row in &self.rows {
            let mut line = String::new();
            for (cell, &(width, to_the_right)) in row.iter().zip(&layout) {
                let padding = " ".repeat(width - cell.width());
                match to_the_right {
                    true => line.extend([&padding, cell, "  "]),
                    false => line.extend([cell, &padding, "  "]),
                }
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn columns_line_up_and_escapes_are_neutralised() {
        let mut table = Table::new(["node", "lid"]);
        table.row(["交換機", "7"]);
        table.row(["\x1b[2J", "1024"]);
        let expected = "node        lid\n交換機        7\n\\u{1b}[2J  1024\n";
        assert_eq!(table.to_string(), expected);
    }
}
