// Which tile of which product a block of a matmul kernel owns, and the pointwise work around the product.
#pragma once

#include "common/elementwise.h"

class ProductTile {
 public:
  Coordinates batch;  // of C; the last two are 0
  int first_row, first_column;

  // Tiles are numbered in bands of 8 rows of tiles, down each band first, so that neighbours share A and B in the cache.
  DEVICE ProductTile(const MatmulArgs& arguments, u32 index, int rows, int columns) : args(arguments), loads(arguments.loads) {
    constexpr u32 kBand = 8;
    u32 down = ceil_div(dim_of(args.c, -2), rows), across = ceil_div(dim_of(args.c, -1), columns);
    batch = Coordinates::outer<2>(args.c, index / (down * across));
    u32 tile = index % (down * across), band = tile / (kBand * across) * kBand, height = lesser(kBand, down - band);
    tile -= band * across;
    first_row = (band + tile % height) * rows, first_column = tile / height * columns;
  }

  // This product's matrix in A, B or C.
  template <class T> DEVICE T* origin(const StridedArg& t) const { return batch.in<T>(t); }

  // Each takes an element and its place in its own matrix, which may lie in a tile's overhang.
  DEVICE float a_value(float stored, int row, int column) const { return a_prologue(at(args.a, row, column), stored, 0.f); }
  DEVICE float b_value(float stored, int row, int column) const { return b_prologue(at(args.b, row, column), stored, 0.f); }
  DEVICE auto c_value(float product, int row, int column) const { return epilogue(at(args.c, row, column), product, 0.f); }

 private:
  DEVICE Loads::At at(const StridedArg& t, int row, int column) const { return loads.at(batch.with(-2, row).with(-1, column).within(t)); }

  const MatmulArgs& args;
  const Loads loads;
};
