"""Read and write .xlsx workbooks, through openpyxl."""
