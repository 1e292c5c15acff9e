// cuDNN's recurrent layers. torch asks where each weight lies in one flat buffer, and moves its parameters there.
// So the sizes and addresses are real. As in cudnn.cpp, trailing arguments are left out.
#include "state.h"

namespace {

// From cudnn_adv.h and cudnn_graph.h.
constexpr int EXECUTION_FAILED = 5000;
constexpr int GATES[] = {1, 1, 4, 3};      // by cudnnRNNMode_t: ReLU, tanh, LSTM, GRU
constexpr int TYPE_BYTES[] = {4, 8, 2};    // by cudnnDataType_t. bfloat16 is further on, and has 2
constexpr size_t SCRATCH_BYTES = 512;      // torch needs some, to tell training from inference

// What a tensor's descriptor remembers. Only cudnnGetRNNWeightParams fills it.
struct Shape {
    int type, rows, columns;
};

// The buffer holds the matrices of all layers, and then the biases. Each direction counts as a layer.
// A layer has a matrix for each gate's input, then one for each gate's state, and last any projection.
struct Network {
    int type, gates, directions, inputs, width, outputs, layers;

    long type_bytes() const { return type < 3 ? TYPE_BYTES[type] : 2; }
    int biases() const { return 2 * gates; }
    int matrices() const { return biases() + (outputs != width); }

    Shape shape(int layer, int matrix) const {
        if (matrix == biases()) return {type, outputs, width};
        if (matrix >= gates) return {type, width, outputs};
        return {type, width, layer < directions ? inputs : directions * outputs};
    }

    long matrix_offset(int layer, int matrix) const {
        long values = 0;
        for (int earlier = 0; earlier < layer * matrices() + matrix; earlier++) {
            Shape of_earlier = shape(earlier / matrices(), earlier % matrices());
            values += long(of_earlier.rows) * of_earlier.columns;
        }
        return values * type_bytes();
    }

    long bias_offset(int layer, int bias) const {
        return matrix_offset(layers, 0) + long(layer * biases() + bias) * width * type_bytes();
    }
};

}  // namespace

#define DESCRIPTOR(kind, Content)                             \
    int cudnnCreate##kind##Descriptor(Content** descriptor) { \
        *descriptor = new Content{};                          \
        return 0;                                             \
    }                                                         \
    int cudnnDestroy##kind##Descriptor(Content* descriptor) { \
        delete descriptor;                                    \
        return 0;                                             \
    }

#define LAUNCHES(name) \
    int name(cudaStream_t* handle) { return enqueue(*handle) ? EXECUTION_FAILED : 0; }

extern "C" {

DESCRIPTOR(Tensor, Shape)
DESCRIPTOR(RNN, Network)
DESCRIPTOR(RNNData, long)
DESCRIPTOR(Filter, long)
DESCRIPTOR(Dropout, long)

LAUNCHES(cudnnRNNForward)
LAUNCHES(cudnnRNNBackwardData_v8)
LAUNCHES(cudnnRNNBackwardWeights_v8)

int cudnnSetRNNDescriptor_v8(Network* network, int algorithm, int cell, int bias_mode, int is_bidirectional,
                             int input_mode, int type, int precision, int math, int inputs, int width, int projection,
                             int layers) {
    int directions = 1 + is_bidirectional;
    *network = {type, GATES[cell], directions, inputs, width, projection ? projection : width, directions * layers};
    return 0;
}

int cudnnGetRNNWeightSpaceSize(void* handle, Network* network, size_t* bytes) {
    *bytes = network->bias_offset(network->layers, 0);
    return 0;
}

int cudnnGetRNNWeightParams(void* handle, Network* network, int layer, size_t bytes, char* buffer, int number,
                            Shape* matrix_shape, char** matrix, Shape* bias_shape, char** bias) {
    if (matrix_shape) *matrix_shape = network->shape(layer, number);
    if (matrix) *matrix = buffer + network->matrix_offset(layer, number);
    if (bias_shape) *bias_shape = {network->type, network->width, 1};
    if (bias) *bias = buffer + network->bias_offset(layer, number);
    return 0;
}

int cudnnGetTensorNdDescriptor(Shape* shape, int room, int* type, int* dimensions, int* sizes) {
    *type = shape->type;
    *dimensions = 3;
    sizes[0] = 1;
    sizes[1] = shape->rows;
    sizes[2] = shape->columns;
    return 0;
}

int cudnnGetRNNTempSpaceSizes(void* handle, Network* network, int mode, void* input, size_t* work, size_t* reserve) {
    *work = SCRATCH_BYTES;
    if (reserve) *reserve = SCRATCH_BYTES;
    return 0;
}

int cudnnDropoutGetStatesSize(void* handle, size_t* bytes) {
    *bytes = SCRATCH_BYTES;
    return 0;
}
}
