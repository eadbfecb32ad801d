"""Pieces of MLIR that the tests of several passes share."""


def dynamic(function):
    """A module whose symbol `n` runs from 1 to 4096."""
    return f"module attributes {{xpuc.symbols = {{n = [1, 4096]}}}} {{\n{function}\n}}"


def dense_layer(weight_attributes='{xpuc.weight = "w"}'):
    """`exp(x @ w.T)` in named ops."""
    return f"""
    func.func @layer(%x: tensor<8x64xf32> {{xpuc.input = "x"}}, %w: tensor<32x64xf32> {weight_attributes})
        -> tensor<8x32xf32> {{
      %zero = arith.constant 0.0 : f32
      %room = tensor.empty() : tensor<64x32xf32>
      %wt = linalg.transpose ins(%w : tensor<32x64xf32>) outs(%room : tensor<64x32xf32>) permutation = [1, 0]
      %empty = tensor.empty() : tensor<8x32xf32>
      %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<8x32xf32>) -> tensor<8x32xf32>
      %y = linalg.matmul ins(%x, %wt : tensor<8x64xf32>, tensor<64x32xf32>)
          outs(%start : tensor<8x32xf32>) -> tensor<8x32xf32>
      %z = linalg.map {{ math.exp }} ins(%y : tensor<8x32xf32>) outs(%empty : tensor<8x32xf32>)
      return %z : tensor<8x32xf32>
    }}
    """


def row_sums(rows, length):
    return f"""
    func.func @sums(%x: tensor<{rows}x{length}xf32>, %start: tensor<{rows}xf32>) -> tensor<{rows}xf32> {{
      %y = linalg.reduce {{ arith.addf }} ins(%x : tensor<{rows}x{length}xf32>)
          outs(%start : tensor<{rows}xf32>) dimensions = [1]
      return %y : tensor<{rows}xf32>
    }}
    """


def squarings(count):
    """`count` matmuls of which each needs the one before."""
    steps = "\n".join(
        f"""%x{n + 1} = linalg.matmul ins(%x{n}, %x{n} : tensor<8x8xf32>, tensor<8x8xf32>)
            outs(%start : tensor<8x8xf32>) -> tensor<8x8xf32>"""
        for n in range(count)
    )
    return f"""
    func.func @powers(%x0: tensor<8x8xf32> {{xpuc.input = "x"}}) -> tensor<8x8xf32> {{
      %start = arith.constant dense<0.0> : tensor<8x8xf32>
      {steps}
      return %x{count} : tensor<8x8xf32>
    }}
    """
