// Small matrices turned over: Conv1d keeps a filter as [dim, width], and most kernels want the taps
// outermost.

// With a constant short side, the compiler vectorises this.
template <class T, int Short>
void transpose_thin(const T* __restrict from, int64_t rows, int64_t columns, T* __restrict to) {
  if (columns == Short) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int c = 0; c < Short; ++c) to[c * rows + r] = from[r * Short + c];
    }
  } else {
    for (int64_t c = 0; c < columns; ++c) {
      for (int r = 0; r < Short; ++r) to[c * Short + r] = from[r * columns + c];
    }
  }
}

// In square tiles, of which the last each way overlaps its neighbour.
template <class T>
void transpose_tiled(const T* from, int64_t rows, int64_t columns, T* to) {
  constexpr int side = std::min(4, kLanes<T>);
  for (int64_t row = 0; row < rows; row += side) {
    const int64_t r = std::min(row, rows - side);
    for (int64_t column = 0; column < columns; column += side) {
      const int64_t c = std::min(column, columns - side);
      Vec<T, side> tile[side];
      FASTCNN_UNROLL
      for (int i = 0; i < side; ++i) tile[i] = load<T, side>(from + (r + i) * columns + c);
      transpose<T, side>(tile);
      FASTCNN_UNROLL
      for (int i = 0; i < side; ++i) store(to + (c + i) * rows + r, tile[i]);
    }
  }
}

template <class T>
void transpose_matrices(const T* from, int64_t count, int64_t rows, int64_t columns, T* to) {
  for (; count > 0; --count, from += rows * columns, to += rows * columns) {
    switch (std::min(rows, columns)) {
      case 1: transpose_thin<T, 1>(from, rows, columns, to); break;
      case 2: transpose_thin<T, 2>(from, rows, columns, to); break;
      case 3: transpose_thin<T, 3>(from, rows, columns, to); break;
      default: transpose_tiled(from, rows, columns, to);
    }
  }
}
