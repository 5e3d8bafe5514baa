//! Aligned columns.

use super::{Page, Text, style};

/// A heading, which may be empty, and the side that the cells under it keep to.
#[derive(Clone, Copy)]
pub enum Column<'a> {
    Left(&'a str),
    Right(&'a str),
}

/// A column with nothing in it is left out. The last cell of a short row runs on over the columns that follow.
pub struct Table<'a> {
    columns: Vec<Column<'a>>,
    rows: Vec<Vec<Text>>,
}

impl<'a> Table<'a> {
    pub fn new(columns: impl Into<Vec<Column<'a>>>) -> Self {
        Self { columns: columns.into(), rows: Vec::new() }
    }

    pub fn row(&mut self, cells: impl Into<Vec<Text>>) {
        self.rows.push(cells.into());
    }

    pub fn draw(&self, page: &mut Page) {
        let heading = |&(Column::Left(text) | Column::Right(text)): &Column| Text::styled(text, style::HEADING);
        let headings: Vec<_> = self.columns.iter().map(heading).collect();
        let widths: Vec<_> = headings.iter().enumerate().map(|(index, heading)| self.width(index, heading)).collect();
        let has_headings = headings.iter().any(|heading| heading.width() > 0);

        for row in has_headings.then_some(&headings).into_iter().chain(&self.rows) {
            let cells = row.iter().enumerate().filter_map(|(index, cell)| {
                if self.runs_on(row, index) {
                    return Some(cell.clone());
                }
                let padding = " ".repeat(widths[index]? - cell.width());
                Some(match self.columns[index] {
                    Column::Left(_) => cell.clone().then(padding),
                    Column::Right(_) => Text::from(padding).then(cell.clone()),
                })
            });
            page.line(Text::join(cells, "  "));
        }
    }

    /// `None` for an empty column.
    fn width(&self, index: usize, heading: &Text) -> Option<usize> {
        let cells = self.rows.iter().filter(|row| !self.runs_on(row, index)).filter_map(|row| row.get(index));
        cells.map(Text::width).max().filter(|&widest| widest > 0).map(|widest| widest.max(heading.width()))
    }

    fn runs_on(&self, row: &[Text], index: usize) -> bool {
        row.len() < self.columns.len() && index + 1 == row.len()
    }
}
