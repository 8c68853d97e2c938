// PCL's moving least squares as a C function, since its upsampling has no command and no Python binding.
#include <algorithm>
#include <pcl/point_types.h>
#include <pcl/search/kdtree.h>
#include <pcl/surface/mls.h>

// Writes at most `capacity` points to `output`, about `density` within each `radius`, and returns their count.
// A `density` of 0 only projects the input points onto the surface.
extern "C" long run_mls(const float* points, long count, double radius, int density, float* output, long capacity) {
    auto input = pcl::make_shared<pcl::PointCloud<pcl::PointXYZ>>();
    for (const float* point = points; point < points + 3 * count; point += 3)
        input->emplace_back(point[0], point[1], point[2]);

    pcl::MovingLeastSquares<pcl::PointXYZ, pcl::PointXYZ> mls;
    mls.setInputCloud(input);
    mls.setSearchMethod(pcl::make_shared<pcl::search::KdTree<pcl::PointXYZ>>());
    mls.setSearchRadius(radius);
    mls.setPolynomialOrder(2);
    mls.setUpsamplingMethod(density ? mls.RANDOM_UNIFORM_DENSITY : mls.NONE);
    mls.setPointDensity(density);
    pcl::PointCloud<pcl::PointXYZ> result;
    mls.process(result);

    long output_count = std::min<long>(result.size(), capacity);
    for (long i = 0; i < output_count; i++) std::copy_n(result[i].data, 3, output + 3 * i);
    return output_count;
}
